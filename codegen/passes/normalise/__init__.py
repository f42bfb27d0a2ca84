"""Passes that leave a program in the one form that all the others expect."""
