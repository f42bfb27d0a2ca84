"""Maths functions as branch-free scalar expressions, shared by every back end."""
