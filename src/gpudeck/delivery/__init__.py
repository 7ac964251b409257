"""How a grant gets from the pod's annotations into its containers."""
