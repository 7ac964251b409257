"""A real Kubernetes control plane on loopback, with gpudeck and simulated nodes."""
