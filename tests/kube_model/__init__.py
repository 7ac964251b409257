"""A plain model of kube-scheduler's filters, for stand-ins and checkers.

The model reads raw JSON and imports nothing of gpudeck, so the two cannot share a mistake.
`tests/comparison` holds both against the real kube-scheduler.
"""
