"""The checks of `gpudeck doctor`."""
