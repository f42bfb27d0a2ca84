"""The GPU back end: kernels become Triton source, then cubins."""
