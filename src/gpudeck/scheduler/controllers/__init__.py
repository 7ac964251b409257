"""The loops that the leader runs beside the extender."""
