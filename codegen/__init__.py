"""The compiler: passes, the cost model, the kernel IR and the back ends."""
