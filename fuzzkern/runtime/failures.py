"""Exceptions from a kernel's call that are the machine's or the harness's, and not the kernel's."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator

from fuzzkern.errors import HarnessError
from fuzzkern.harness.loading import describe
from fuzzkern.harness.target import Target
from fuzzkern.model.trace import Unrunnable

REFUSED_WRITE = "this machine failed a write of the kernel's"
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.EPIPE)
# A compiler that runs as a subprocess passes on only the text.
_NO_ROOM = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "File size limit exceeded")


def raise_unless_the_kernels(error: BaseException, target: Target) -> None:
    """Raises Unrunnable for the machine's trouble, and HarnessError for a missing module."""
    if "storage that is not resizable" in str(error):
        raise Unrunnable("the kernel resizes a tensor that has guard zones") from None
    for cause in causes(error):
        refused = isinstance(cause, OSError) and cause.errno in _CANNOT_WRITE
        if refused or any(text in str(cause) for text in _NO_ROOM):
            raise Unrunnable(f"{REFUSED_WRITE}: {cause}") from None
    if isinstance(error, ImportError) and not isinstance(error, target.rejects):
        where = describe(error, f"{target.file}:{target.line}")
        raise HarnessError(f"{where} (when {target.name} was called)") from None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and each one that it was raised from or while handling."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
