"""Reads manifests and controllers, and works out the pods that they would create."""
