"""Passes over HLO, one a file. Each returns whether it changed the module."""
