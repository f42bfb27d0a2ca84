"""Families that serve every back end."""
