"""Drawing, mutating, choosing and shrinking cases. It runs no kernel."""
