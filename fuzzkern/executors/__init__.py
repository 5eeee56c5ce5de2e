"""Takes a case through reference, kernel and gates, in this process."""
