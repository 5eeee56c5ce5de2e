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

from fuzzkern.backends import devices
from fuzzkern.backends.fake_gpu import load_harness
from fuzzkern.crossarch import saved_call
from fuzzkern.errors import InternalError, UsageError
from fuzzkern.harness.sources import Source
from fuzzkern.runtime.children import python_command
from fuzzkern.workers.single_call import CheckRequest, check_call


def lacks_interpreter(device: str) -> bool:
    """Whether Triton kernels cannot run on this device in this process."""
    triton = sys.modules.get("triton")
    return device == "cpu" and triton is not None and not triton.knobs.runtime.interpret


def check_interpreted(source: Source, request: CheckRequest) -> list[str]:
    """Returns a line for each violation, as `check_call` does."""
    options = {"only": request.only, "tries": request.tries, "timeout": request.timeout}
    options["seed"] = request.seed
    question = {"source": [source.location, source.name], "call": saved_call.pack(request.call)}
    with tempfile.NamedTemporaryFile("r") as file:
        subprocess.run(
            python_command(__name__, "main", file.name),
            input=json.dumps(question | options).encode(),
            env=os.environ | {"TRITON_INTERPRET": "1"},
        )
        answer = json.loads(file.read() or '{"failed": "the new process gave no answer"}')
    if "problems" in answer:
        return answer["problems"]
    raise UsageError(answer["refused"]) if "refused" in answer else InternalError(answer["failed"])


def main() -> None:
    """The new Python: reads the call from standard input, and writes its answer to a file."""
    question = json.load(sys.stdin)
    source, call = Source(*question.pop("source")), question.pop("call")
    request = CheckRequest(saved_call.unpack(call), devices.prepare("cpu"), **question)
    answer: dict[str, Any]
    try:
        answer = {"problems": check_call(lambda: load_harness(source)[0], request)}
    except UsageError as error:
        answer = {"refused": str(error)}
    except InternalError as error:
        answer = {"failed": error.detail}
    with open(sys.argv[1], "w") as file:
        json.dump(answer, file)
