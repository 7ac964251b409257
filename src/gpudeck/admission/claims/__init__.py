"""Turns DRA claims into gpudeck's own requests, and grants back into claims."""
