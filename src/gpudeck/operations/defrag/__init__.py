"""Planning moves that gather free room, and carrying them out."""
