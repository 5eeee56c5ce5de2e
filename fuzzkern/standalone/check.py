"""`Check`: one way for a script to show a finding, and the pieces of source that checks share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fuzzkern.harness.target import Target
from fuzzkern.model import places
from fuzzkern.model.case import Case
from fuzzkern.model.gates import GATES
from fuzzkern.model.verdict import Violation
from fuzzkern.oracle.call_checks import Observation
from fuzzkern.runtime.call import Call

BUG = "BUG: "
"""Begins the message of each assertion about the finding."""


@dataclass(frozen=True)
class Failure:
    """A finding's case, as it has just failed."""

    target: Target
    case: Case
    call: Call
    violation: Violation
    seen: Observation | None
    """None for a kernel that crashes or hangs, which is not run here."""
    timeout: float

    @property
    def is_interpreted(self) -> bool:
        return self.call.device == "cpu" and bool(self.seen and self.seen.run.trace.launches)

    def placed(self, poison: str = "") -> str:
        """A statement that puts new `inputs` and `upstream` on the device."""
        is_huge = self.case.is_far or self.case.periods
        is_padded = GATES[self.violation.gate].about_memory and not is_huge
        how = f"padded, DEVICE{', ' * bool(poison)}{poison}" if is_padded else "on_device, DEVICE"
        return f"inputs, upstream = copies(make_inputs(), {how})"

    def whole_call(self) -> str:
        call = "call_kernel(inputs)"
        return f"backward({call}, upstream)" if self.call.grad else call

    def result_function(self, wanted: Sequence[str]) -> str:
        """Defines `result_of`, which gives the result at one place, or a list for several."""
        assert self.seen is not None
        outputs = [*(self.seen.run.outputs or self.seen.expected.outputs)]
        selectors = {place: f"flat(out)[{at}]" for at, place in enumerate(outputs)}
        for name, _ in self.call.operands():
            selectors[places.gradient(name)] = f"{argument(name)}.grad"
            selectors[places.updated(name)] = argument(name)
        chosen = [selectors[place] for place in wanted]
        lines = ["def result_of(function, inputs, upstream):", "out = function(inputs)"]
        lines += ["backward(out, upstream)"] * any(map(places.is_gradient, wanted))
        lines += [f"return {chosen[0] if len(chosen) == 1 else '[' + ', '.join(chosen) + ']'}"]
        return "\n    ".join(lines)


@dataclass(frozen=True)
class Check:
    lines: Sequence[str]
    """The body of the script's `main`. It may use the names in parts.py and interpreter.py."""
    functions: Sequence[str] = ()
    """Definitions that those lines use."""
    sign: str = BUG
    """A regular expression that the script's output matches if it fails for this reason."""
    may_crash: bool = False
    """Whether death by a signal shows the finding too."""
    values: Sequence[tuple[float, float]] = ()
    """If given, the wrong value that it reports must be one of these, each with a tolerance."""
    on_cpu: bool = False
    """It needs Triton's interpreter, wherever the finding was made."""
    names: dict[str, Callable[..., object]] = field(default_factory=dict)
    """Functions of the harness that the lines call, by the names that they use."""


def argument(name: str, holder: str = "inputs") -> str:
    """Source for an input, an item of a list such as `xs[2]`, or an upstream gradient."""
    if name.startswith("upstream."):
        return f"upstream[{int(name.partition('.')[2])}]"
    key, bracket, rest = name.partition("[")
    return f"{holder}[{key!r}]{bracket}{rest}"
