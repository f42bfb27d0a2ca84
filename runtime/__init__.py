"""Loading and running executables. `native/` is the C core."""
