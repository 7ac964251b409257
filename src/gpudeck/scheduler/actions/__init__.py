"""The writes that carry out a decision: touching, binding and evicting pods."""
