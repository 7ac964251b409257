"""The cluster as the scheduler and the commands see it, and the rules by which pods are placed."""
