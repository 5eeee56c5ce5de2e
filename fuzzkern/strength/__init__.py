"""`fuzzkern strength`: mutation testing of a target's Triton kernels (docs/strength.md)."""
