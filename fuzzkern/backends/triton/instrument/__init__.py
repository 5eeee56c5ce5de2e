"""Features and bounds checks from inside compiled kernels. See docs/triton-internals.md."""
