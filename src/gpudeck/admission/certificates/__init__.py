"""The TLS certificates of the webhook and of the extender."""
