"""The search that a worker runs, and the engines that drive it."""
