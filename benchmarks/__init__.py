"""Speed, measured beside XLA in one run. docs/performance.md has the method and the results."""
