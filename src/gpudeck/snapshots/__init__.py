"""A cluster at one moment, as a command reads it from the API server or from a file."""
