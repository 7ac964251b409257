"""The dashboard: a read-only page, and the routes that serve it."""
