"""Cards, requests, grants, settings and their stored forms. Pure."""
