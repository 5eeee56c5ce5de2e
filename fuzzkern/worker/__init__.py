"""The disposable processes that run kernels, and the channels to them."""
