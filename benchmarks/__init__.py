"""Speed and memory. docs/performance.md has the figures."""
