"""The scheduler's decisions. They change only the ledger, and do no I/O."""
