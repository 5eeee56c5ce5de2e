"""A coverage-guided differential fuzzer for GPU kernels. Importing it does not import torch."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from fuzzkern.api import check, fuzz, verify
    from fuzzkern.errors import HarnessError, InternalError, UsageError
    from fuzzkern.harness.target import Target, target
    from fuzzkern.inputs.declarations import choice, gradient, indices, number, offsets, tensor
else:
    # Names are imported on first use, so that the command can catch Ctrl-C from its first moment.
    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name in ("api", "errors"):
            return import_module(f"fuzzkern.{name}")
        for module in (
            ("errors", "inputs.declarations", "harness.target", "api") if name in __all__ else ()
        ):
            if name in (members := vars(import_module(f"fuzzkern.{module}"))):
                return globals().setdefault(name, members[name])
        raise AttributeError(f"module 'fuzzkern' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.1.0"
__all__ = [
    "HarnessError",
    "InternalError",
    "Target",
    "UsageError",
    "check",
    "choice",
    "fuzz",
    "gradient",
    "indices",
    "number",
    "offsets",
    "target",
    "tensor",
    "verify",
]
