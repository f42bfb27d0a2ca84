"""`explain`: why a program takes the time and memory that it does."""
