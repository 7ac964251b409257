"""Everything that exists because kube-scheduler calls gpudeck as an extender."""
