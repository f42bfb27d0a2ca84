"""Families for a CPU: vectors, caches and threads."""
