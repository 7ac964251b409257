"""The webhook that prepares GPU pods for their grant, and its certificates."""
