"""The extender that kube-scheduler calls: filter, prioritize, bind, and waking those who wait."""
