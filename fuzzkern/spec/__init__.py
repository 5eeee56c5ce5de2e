"""What a harness declares. Nothing here imports torch."""
