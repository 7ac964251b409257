"""The probe: a program that proves, on a node's own card and driver, that a memory limit holds."""
