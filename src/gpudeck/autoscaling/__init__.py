"""Which nodes the waiting pods need, and how an autoscaler is asked for them. It does no I/O."""
