"""Pallas kernels, turned into the `grid`, `load` and `store` ops of `hlo/ops/grids.py`."""
