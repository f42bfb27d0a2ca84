"""Errors, options and files: what every other layer may use."""
