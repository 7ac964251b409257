"""What every long-running process needs: HTTP listeners, event loops, signals and logs."""
