"""Plain data that every other part shares: cases, verdicts, findings. It imports no torch."""
