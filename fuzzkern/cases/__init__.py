"""Cases as data: generating, mutating and simplifying them. Nothing here imports torch."""
