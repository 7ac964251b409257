"""Why a pod waits, and what would help. Each remedy is tried on the engine before it is offered."""
