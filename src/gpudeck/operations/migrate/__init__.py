"""`gpudeck migrate`: what it takes to replace another GPU-sharing system."""
