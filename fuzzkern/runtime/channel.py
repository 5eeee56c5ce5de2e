"""JSON messages over a socket."""

from __future__ import annotations

import json
from multiprocessing.connection import Connection
from typing import Any

Message = dict[str, Any]


class Channel:
    def __init__(self, descriptor: int) -> None:
        self.connection = Connection(descriptor)

    def send(self, kind: str, **fields: Any) -> None:
        self.connection.send_bytes(json.dumps({"kind": kind, **fields}).encode())

    def receive(self) -> Message:
        """Waits for a message. Raises EOFError once the other end is gone, even mid-message."""
        try:
            return json.loads(self.connection.recv_bytes())
        except OSError as error:
            raise EOFError from error
