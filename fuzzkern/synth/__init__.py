"""Makes a target from an `nn.Module`: infers its dims and inputs, and runs it as the reference."""
