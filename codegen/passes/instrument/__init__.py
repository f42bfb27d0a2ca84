"""Passes that make a program check or record itself, if an option asks."""
