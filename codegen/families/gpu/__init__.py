"""Families for a GPU: tiles, shared memory and tensor cores."""
