"""The CPU back end: kernels become LLVM IR that is already vectorised, then object code."""
