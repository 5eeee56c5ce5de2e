"""Import paths that earlier releases published. The code is in `backends` and `model`."""
