"""Share GPUs among Kubernetes pods, card by card."""

__version__ = "0.1.0"
