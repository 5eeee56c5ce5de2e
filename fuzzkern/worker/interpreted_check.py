"""Runs `fk.check` in a new Python, for a caller that imported Triton without its interpreter.

Triton fixes its mode at import, so on a CPU such a process cannot launch any of its kernels.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from typing import Any

from fuzzkern.errors import InternalError, UsageError
from fuzzkern.execution import devices
from fuzzkern.execution.fake_gpu import load_harness
from fuzzkern.spec.sources import Source
from fuzzkern.worker import parcels
from fuzzkern.worker.single import Request, examine_apart

_LAUNCH = f"import sys; sys.path[:0] = sys.argv[2:]; import {__name__} as m; m.main()"


def lacks_interpreter(device: str) -> bool:
    """Whether Triton kernels cannot run on this device in this process."""
    triton = sys.modules.get("triton")
    return device == "cpu" and triton is not None and not triton.knobs.runtime.interpret


def examine_interpreted(source: Source, request: Request) -> list[str]:
    """One line for each violation, as `examine_apart` gives."""
    options = {"only": request.only, "tries": request.tries, "timeout": request.timeout}
    question = {"source": [source.location, source.name], "call": parcels.pack(request), **options}
    with tempfile.NamedTemporaryFile("r") as file:
        subprocess.run(
            [sys.executable, "-P", "-c", _LAUNCH, file.name, *sys.path],
            input=json.dumps(question).encode(),
            env=os.environ | {"TRITON_INTERPRET": "1"},
        )
        answer = json.loads(file.read() or '{"failed": "the new process gave no answer"}')
    if "problems" in answer:
        return answer["problems"]
    raise UsageError(answer["refused"]) if "refused" in answer else InternalError(answer["failed"])


def main() -> None:
    question = json.load(sys.stdin)
    source, call = Source(*question.pop("source")), question.pop("call")
    request = Request(device=devices.prepare("cpu"), **parcels.arguments(call), **question)
    answer: dict[str, Any]
    try:
        answer = {"problems": examine_apart(lambda: load_harness(source)[0], request)}
    except UsageError as error:
        answer = {"refused": str(error)}
    except InternalError as error:
        answer = {"failed": error.detail}
    with open(sys.argv[1], "w") as file:
        json.dump(answer, file)
