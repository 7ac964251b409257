"""The proxy through which gpudeck's own kube-scheduler reaches the API server."""
