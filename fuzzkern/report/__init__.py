"""Findings and statistics as text, JSON and scripts. No torch."""
