"""Errors that end a command with a message and an exit code of their own."""


class UsageError(Exception):
    """Wrong usage, or a workdir, device or file that cannot be used. Exit code 2."""


class HarnessError(UsageError):
    """A mistake in a harness. Exit code 2."""


class InternalError(RuntimeError):
    """fuzzkern's own code raised while it judged a case, which says nothing about the kernel.

    Exit code 70. `case` is that case as JSON, if there was one.
    """

    def __init__(self, detail: str, case: str = "") -> None:
        super().__init__(detail, case)
        self.detail, self.case = detail.strip(), case

    def __str__(self) -> str:
        case = f"\nthe case: {self.case[:4000]}" if self.case else ""
        return f"fuzzkern itself failed; the kernel is not to blame:\n{self.detail}{case}"
