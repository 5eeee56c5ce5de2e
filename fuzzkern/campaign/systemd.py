"""Tells systemd that a run is ready and alive, by the protocol of sd_notify(3)."""

from __future__ import annotations

import contextlib
import os
import socket
import time

from fuzzkern.campaign.progress import Progress

_PING_SECONDS = 1.0


class Notifier:
    """Does nothing outside a service of Type=notify."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._pinged: float | None = None

    def update(self, progress: Progress) -> None:
        """Pings the watchdog. Call it from the loop that writes to the workdir, to cover that."""
        if self._pinged is None:
            self._send("READY=1")
        elif time.monotonic() - self._pinged < _PING_SECONDS:
            return
        self._pinged = time.monotonic()
        cases = sum(target.counts["cases"] for target in progress.targets)
        status = (
            f"{cases} cases, {len(progress.findings)} findings, {len(progress.new)} of them new"
        )
        self._send(f"WATCHDOG=1\nSTATUS={status}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def _send(self, state: str) -> None:
        if self._address:
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
            ):
                sender.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)
