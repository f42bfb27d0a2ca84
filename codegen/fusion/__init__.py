"""The parts of the `fuse` pass."""
