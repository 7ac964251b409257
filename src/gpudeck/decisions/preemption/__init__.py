"""Which running pods have to be evicted so that a waiting entry fits."""
