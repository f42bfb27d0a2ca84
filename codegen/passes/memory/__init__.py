"""Passes that decide layouts, the order of steps, and which arrays share memory."""
