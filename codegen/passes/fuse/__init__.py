"""Passes that decide which work shares a kernel, or a launch."""
