"""Reading the cards, and judging their health."""
