"""Passes that rewrite ops as those that the target's kernels compute well."""
