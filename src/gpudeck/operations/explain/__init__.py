"""`gpudeck explain`: where a pod runs, or why it waits."""
