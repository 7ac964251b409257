"""What each team uses, whose turn it is, and which teams have borrowed room."""
