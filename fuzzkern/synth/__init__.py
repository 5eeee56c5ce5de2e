"""Makes a target from a pair of `nn.Module`s."""
