"""Counts a search's calls of its kernel, and passes them on to the supervisor's `CallLog`."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from fuzzkern.harness.target import Target
from fuzzkern.model.call_log import CUT_SHORT, log_line
from fuzzkern.workers.channel import Channel
from fuzzkern.workers.shared_status import SharedStatus

_BATCH_BYTES = 2**13


class CallRecorder:
    """Lines wait in shared memory until a batch is full, so that a crash loses none."""

    def __init__(self, target: Target, channel: Channel, status: SharedStatus) -> None:
        self._channel, self._status = channel, status
        self._calls, self._unsent = 0, ""

        @functools.wraps(target.kernel, updated=())
        def counted(**inputs: Any) -> Any:
            self._calls += 1
            return target.kernel(**inputs)

        self.target = replace(target, kernel=counted)
        """The target to run, whose calls are counted."""

    def record(self, case: str, finished: bool) -> bool:
        """Logs the calls since the previous record. Returns whether the last one was cut short."""
        was_cut = self._calls > 0 and not finished
        whole, self._calls = self._calls - was_cut, 0
        lines = [log_line(case, whole)] * bool(whole) + [CUT_SHORT] * was_cut
        self._unsent += "".join(f"{line}\n" for line in lines)
        if len(self._unsent) > _BATCH_BYTES:
            self.flush()
        else:
            self._status.post_calls(self._unsent)
        return was_cut

    def flush(self) -> None:
        if self._unsent:
            self._status.post_calls("")
            self._channel.send("calls", lines=self._unsent)
            self._unsent = ""
