"""The reports on cards, gangs and workloads that several commands share."""
