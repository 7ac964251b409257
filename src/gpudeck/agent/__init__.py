"""The agent on each node: it reads the cards and keeps the inventory published."""
