"""Passes that share work between devices and between threads."""
