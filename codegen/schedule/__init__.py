"""What families share: the dependence analysis, the size of tasks, and ways to write statements."""
