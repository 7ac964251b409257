"""Access to the Kubernetes API. It knows nothing of GPUs."""
