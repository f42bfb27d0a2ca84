"""kiln, a JAX backend. Select it with `JAX_PLATFORMS=kiln`; importing this loads nothing."""
