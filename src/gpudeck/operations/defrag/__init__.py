"""`gpudeck defrag`: plans moves that gather free room, and carries the moves out."""
