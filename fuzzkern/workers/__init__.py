"""Both ends of every worker process: what runs in it, and the handle on it."""
