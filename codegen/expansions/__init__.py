"""Rare ops written in terms of common ones. The pass `expand_ops` applies them."""
