"""Passes that rewrite ops as cheaper ones."""
