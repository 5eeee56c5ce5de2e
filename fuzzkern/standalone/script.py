"""Writes the scripts that may show a finding. `drafts` is a `WorkerExecutor.job`."""

from __future__ import annotations

import ast
import re
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.executors import memory_needs
from fuzzkern.executors.in_process import InProcessExecutor
from fuzzkern.fuzzer.sizes import MAX_ELEMENTS
from fuzzkern.harness.calling import Caller, declared
from fuzzkern.harness.target import Function, Target
from fuzzkern.inputs.base import input_name
from fuzzkern.model.case import Case
from fuzzkern.model.clock import Clock, Phase
from fuzzkern.model.executor import ExecRequest, verdict_of
from fuzzkern.model.symptoms import recurs
from fuzzkern.model.verdict import Violation
from fuzzkern.oracle import gates
from fuzzkern.runtime.call import operands_in
from fuzzkern.runtime.history import fitted
from fuzzkern.runtime.reach import reach
from fuzzkern.runtime.script import input_statements
from fuzzkern.runtime.tiled.call import judged_call, kernels_call
from fuzzkern.standalone import interpreter, parts
from fuzzkern.standalone.bundle import Bundle
from fuzzkern.standalone.check import Check, Failure
from fuzzkern.standalone.expressions import Expressions, call_text
from fuzzkern.standalone.gate_checks import checks_for
from fuzzkern.standalone.source import CannotStandAlone

Json = dict[str, Any]
_GAP = "\n\n\n"
_ENDS_THE_PROCESS = ("signal", "device", "exit", "memory", "hang")
_RESERVED = """DEVICE main make_inputs call_kernel call_reference result_of inputs out step results
ensures strided pattern random_tables
tile_views sampled_rows sampled_view write_tiles""".split()  # noqa: SIM905
_HELPERS = {
    name: module
    for module in (parts, interpreter)
    for name, value in vars(module).items()
    if getattr(value, "__module__", None) == module.__name__
}


def drafts(
    target: Target,
    device: str,
    clock: Clock,
    case: Json,
    violation: Json,
    tries: int,
    timeout: float,
) -> Json:
    """Returns {"drafts": [...]} with the fields of each `Draft`, or {"refused": reason}."""
    stored, reason = fitted(Case.from_json(case), target.domain)
    if reason:
        raise HarnessError(f"the harness has changed: {reason}")
    if (
        stored.is_large
        and memory_needs.elements(target, stored, device, stored.periods) > 2 * MAX_ELEMENTS
    ):
        return {"refused": "its tensors are too large to write out, and repeat no smaller ones"}
    try:
        failure = _failure(target, stored, device, clock, Violation(**violation), tries, timeout)
        clock.enter(Phase.OURS)
        checks = checks_for(failure)
        checks += [  # The longer scripts, for a kernel that Triton's own interpreter cannot run.
            replace(
                check, lines=["if DEVICE == 'cpu':", "    complete_interpreter()", *check.lines]
            )
            for check in checks
            if failure.is_interpreted or check.on_cpu
        ]
        return {"drafts": [_Script(failure, check).draft() for check in checks]}
    except CannotStandAlone as refusal:
        return {"refused": str(refusal)}
    finally:
        clock.enter(Phase.IDLE)


def _failure(
    target: Target,
    case: Case,
    device: str,
    clock: Clock,
    stored: Violation,
    tries: int,
    timeout: float,
) -> Failure:
    if stored.kind == "history" and stored.site != "results":  # The site is the symptom's gate.
        if not re.search(r"calls?, \w+(Error|Exception)\b", stored.message):
            kind = "hang" if stored.site == "RUN-02" else "signal"
            stored = replace(stored, gate=stored.site, kind=kind)
    if stored.kind in _ENDS_THE_PROCESS and stored.gate.startswith("RUN"):
        return Failure(target, case, judged_call(target, case, device), stored, None, timeout)
    for _ in range(tries):
        observed: list[gates.Observation] = []
        executor = InProcessExecutor(target, device, clock, on_observation=observed.append)
        if found := recurs(stored, verdict_of(executor, ExecRequest(case))):
            seen = observed[-1]
            if case.history:
                found = next(v for v in gates.violations(seen) if not v.waiver(target.waive))
            return Failure(target, case, seen.call, found, seen, timeout)
    if stored.gate == "RES-02":
        raise CannotStandAlone("only a GPU of that architecture shows it; export it there")
    raise CannotStandAlone("its case does not fail here")


class _Script:
    def __init__(self, failure: Failure, check: Check) -> None:
        self._failure, self._check, self._target = failure, check, failure.target
        self._bundle = bundle = Bundle(_harness(failure.target), _RESERVED)
        self._expressions = Expressions(bundle, failure.target)
        for name, module in _HELPERS.items():  # So that a clash renames the harness's.
            bundle.claim(name, (module.__name__, name))
        for name in ("torch", "os", "functools", "faulthandler", "sys"):
            bundle.claim(name, name)
        self._input_helpers: dict[str, None] = {}
        self._math = {name: bundle.claim(name, f"math.{name}") for name in ("inf", "nan")}

    def draft(self) -> Json:
        failure, check, bundle = self._failure, self._check, self._bundle
        device = "cpu" if check.on_cpu else failure.call.device.partition(":")[0]
        main = "\n".join([*self._setup(), *check.lines, "print('passed')"])
        own = [self._make_inputs("make_inputs", failure.case, "for_reference" in main)]
        own += [
            self._make_inputs(f"earlier_inputs_{at}", earlier.case, False)
            for at, earlier in enumerate(failure.case.history)
        ]
        own += [self._caller("call_kernel", self._target.kernel, "kernel")]
        if "call_reference" in main:
            own += [self._caller("call_reference", self._target.reference, "reference")]
        own += [f"{name} = {self._expressions.of(f, name)}" for name, f in check.names.items()]
        own += [*check.functions, f"def main():\n{textwrap.indent(main, '    ')}"]
        own = [*self._input_helpers, *own, 'if __name__ == "__main__":\n    main()']
        self._import_what_is_used(_GAP.join(own))
        copied = bundle.code(_GAP.join([*self._expressions.definitions, *own]))
        helpers = [text for name, text in copied if name in (parts.__name__, interpreter.__name__)]
        blocks = [text for _, text in copied if text not in helpers]
        blocks += [*self._expressions.definitions, "# What follows builds the inputs and checks."]
        blocks += [*helpers, *own]
        files = [bundle.harness.source.file, *reach(self._target.kernel).files]
        return {
            "code": _GAP.join([self._imports(device), *blocks]) + "\n",
            "sign": check.sign,
            "may_crash": check.may_crash,
            "values": [(repr(value), slack) for value, slack in check.values],
            "libraries": sorted(bundle.libraries - sys.stdlib_module_names),
            "variables": bundle.paths,
            "path": self._library_folders(),
            "private_folders": [*{str(Path(file).parent) for file in files}, str(Path.home())],
        }

    def _import_what_is_used(self, own: str) -> None:
        used = {node.id for node in ast.walk(ast.parse(own)) if isinstance(node, ast.Name)}
        for name in sorted(used):
            if name in _HELPERS:
                self._bundle.name(vars(_HELPERS[name]), name)
            elif name in ("torch", "functools", "faulthandler", "sys"):
                self._bundle.library(name)
            elif name in self._math:
                self._bundle.library("math", name)

    def _imports(self, device: str) -> str:
        failure, bundle = self._failure, self._bundle
        uses_triton = (
            "triton" in bundle.libraries or reach(self._target.kernel).names_triton_kernels
        )
        uses_triton |= bool(failure.seen and failure.seen.run.trace.launches)
        lines = ["from __future__ import annotations", ""] * bundle.postpones_annotations
        lines += ["import os", ""] * uses_triton + [f'DEVICE = "{device}"']
        if uses_triton:
            lines += ['if DEVICE == "cpu":', '    os.environ["TRITON_INTERPRET"] = "1"']
        imports = bundle.imports - ({"import os"} if uses_triton else set())
        return "\n".join([*lines, "", *sorted(imports, key=lambda line: (line[0] == "f", line))])

    def _setup(self) -> list[str]:
        """What comes before the check: the autotuner's configs, and earlier calls."""
        failure, lines = self._failure, []
        configs = failure.seen.run.trace.configs if failure.seen else {}
        if configs or (not failure.seen and reach(self._target.kernel).names_triton_kernels):
            lines += [f"pin_autotuner({dict(configs)!r})"]
        for at, earlier in enumerate(failure.case.history):
            lines += [f"for _ in range({earlier.times}):"]
            lines += [f"    inputs, upstream = copies(earlier_inputs_{at}(), on_device, DEVICE)"]
            lines += ["    try:", "        backward(call_kernel(inputs), upstream)"]
            lines += ["    except Exception:", "        pass  # Only the state it leaves matters."]
        return lines

    def _make_inputs(self, name: str, case: Case, for_reference: bool) -> str:
        target, device = self._target, self._failure.call.device
        options = {"for_reference": True} if for_reference else {}
        *helpers, body = input_statements(target, case, device, **options).split(_GAP)
        self._input_helpers |= dict.fromkeys(helpers)
        lines = [line for line in body.split("\n") if line]
        if for_reference:
            lines += ["inputs = reference_inputs if for_reference else inputs"]
        for key, value in kernels_call(target, case, device).arguments.items():
            is_plain = value is None or type(value) in (bool, int, float, str)
            if not (is_plain and repr(value) in body) and not [*operands_in(key, value)]:
                lines += [f"inputs[{key!r}] = {self._expressions.of(value, key)}"]
        signature = f"def {name}({'for_reference=False' * for_reference}):"
        return "\n    ".join([signature, *lines, "return inputs, upstream"])

    def _caller(self, name: str, function: Function, role: str) -> str:
        """Defines a function that takes the dict of inputs, and calls the harness's function."""
        target, failure = self._target, self._failure
        caller = function if isinstance(function, Caller) else None
        sources = {key: f"inputs[{key!r}]" for key in target.inputs} | {"step": "step"}
        sources |= {"step": "inputs['step']"} if "step" in target.inputs else {}
        for key in target.steps.sliced if target.steps else ():
            sources[key] += "[step]" * (failure.call.arguments[key] is not None)
        positional = caller.positional if caller else {}
        names = caller.names if caller else [*target.inputs]
        arguments = [
            sources[key] if key in names else self._expressions.of(default, key)
            for key, default in positional.items()
        ]
        arguments += [f"{key}={sources[key]}" for key in names if key not in positional]
        if not all(key.isidentifier() for key in names):
            arguments = [f"**{{{', '.join(f'{key!r}: {sources[key]}' for key in names)}}}"]
        call = call_text(self._expressions.named(declared(function), role), arguments)
        lines = self._steps(call) if target.steps else f"return {call}".split("\n")
        written = {input_name(key) for key in failure.call.grad} & target.inplace
        if written:
            changed = ", ".join(f"{key!r}: writable(inputs[{key!r}])" for key in sorted(written))
            lines.insert(0, f"inputs = {{**inputs, {changed}}}")
        if failure.seen and failure.seen.run.draws:
            lines.insert(0, f"torch.manual_seed({failure.call.seed % 2**63})")
        if role == "kernel" and target.rejects and not failure.case.history:
            kinds = self._expressions.of(target.rejects, "rejects")
            refusal = "    print('passed: the kernel refuses these inputs:', refusal)"
            lines = ["try:", *(f"    {line}" for line in lines), f"except {kinds} as refusal:"]
            lines += [refusal, "    sys.exit(0)"]
        return "\n    ".join([f"def {name}(inputs):", *lines])

    def _steps(self, call: str) -> list[str]:
        steps = self._target.steps
        assert steps is not None
        lines = ["inputs, results = dict(inputs), []", f"for step in range(inputs[{steps.dim!r}]):"]
        lines += textwrap.indent(f"out = {call}", "    ").split("\n")
        lines += [f"    results.append({'snapshot(out)' if steps.inplace else 'out'})"]
        for name, keys in steps.carry.items():
            lines += [f"    inputs[{name!r}] = selected(out, {', '.join(map(repr, keys))})"]
        return [*lines, "return results"]

    def _library_folders(self) -> list[str]:
        """This process's import path, without the harness's folder unless a library is in it."""
        folder = Path(self._bundle.harness.source.file).parent
        is_needed = any((folder / name).is_dir() for name in self._bundle.libraries)
        return [entry for entry in sys.path if entry and (is_needed or Path(entry) != folder)]


def _harness(target: Target) -> dict[str, Any]:
    """The namespace of the file that holds the target."""
    modules = [vars(module) for module in [*sys.modules.values()] if hasattr(module, "__dict__")]
    holders = [
        names
        for names in modules
        if names.get("__file__") == target.file or "fuzzkern_harness_" in names.get("__name__", "")
    ]
    return max(holders, key=lambda names: any(value is target for value in names.values()))
