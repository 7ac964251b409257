"""The ledger, and the one engine that places pods on it. Pure: the clock is passed in."""
