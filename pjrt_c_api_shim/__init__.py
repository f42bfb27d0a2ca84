"""The PJRT C API. It translates between PJRT and the runtime, and decides nothing."""
