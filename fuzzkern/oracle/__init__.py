"""Decides whether what a case showed breaks a contract."""
