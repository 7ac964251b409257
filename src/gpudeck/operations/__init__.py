"""What the commands and the Python API do. Nothing here parses flags or prints."""
