"""`gpudeck plan`: where pods would go."""
