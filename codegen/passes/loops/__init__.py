"""Passes that move work out of loops, or into better shape inside them."""
