"""The extender that kube-scheduler calls, its controllers, and leader election."""
