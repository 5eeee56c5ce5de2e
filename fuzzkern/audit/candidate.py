"""Loads the candidate, gives it the reference's parameters, and calls it with the cheat checks."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from fuzzkern.audit.formats.loading import candidate_class
from fuzzkern.audit.patches import PatchGuard
from fuzzkern.audit.unfinished import finished_outputs
from fuzzkern.backends import gpu_checks
from fuzzkern.backends.fake_cuda import faking_cuda
from fuzzkern.backends.fake_gpu import without_streams
from fuzzkern.errors import HarnessError
from fuzzkern.model.dtypes import dtype_name
from fuzzkern.model.trace import Breach, Unrunnable
from fuzzkern.runtime import randomness
from fuzzkern.runtime.modes import Mode
from fuzzkern.synth import modules
from fuzzkern.synth.blame import users_code
from fuzzkern.synth.matching import in_form
from fuzzkern.synth.modules import SEED, as_bytes, tensors_of
from fuzzkern.synth.plan import Link
from fuzzkern.synth.reference import Given, Reference, exact_backward, exact_torch, grad_mode
from fuzzkern.synth.shared_draws import SharedDraws, difference
from fuzzkern.synth.task import Task, Values


class Candidate:
    def __init__(self, path: Path, builds: Path, task: Task | None = None) -> None:
        """Loads the file as a candidate for `task`. Its extensions are built in `builds`."""
        self._guard, self._needs_fake_cuda = PatchGuard(), False
        try:
            with _private_builds(builds):
                self.model_class = candidate_class(path, task, builds.parent)
        finally:
            self._patched = self._guard.undo()

    def model(self, task: Task, sizes: Values, seed: int = SEED) -> nn.Module:
        with modules.Relocated("cpu"):
            arguments = task.init_inputs(sizes)
        with self.guarded(), modules.seeded(seed), users_code():
            return self.model_class(*arguments)

    def forward(
        self, model: nn.Module, arguments: Sequence[Any], device: torch.device | str
    ) -> list[Any]:
        """Calls the model. Once it has refused CPU tensors, they claim to be on a GPU."""
        with without_streams():  # A CPU cannot show whether it waits for its streams.
            if not self._needs_fake_cuda:
                try:
                    return modules.outputs_of(model, arguments, device)
                except Exception as error:
                    if str(device) != "cpu" or not asks_for_a_gpu(error):
                        raise
                self._needs_fake_cuda = True
            with faking_cuda():
                return modules.outputs_of(model, arguments, device)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._patched += self._guard.undo()

    def check_patches(self) -> None:
        """Raises Breach if the candidate has ever patched a module, if only as it loaded."""
        if self._patched:
            names = ", ".join(sorted(set(self._patched)))
            raise Breach("RUN-01", "patch", f"the candidate replaced {names}")


def asks_for_a_gpu(error: Exception) -> bool:
    return not isinstance(error, Breach) and gpu_checks.asks_for_a_gpu(error)


@contextlib.contextmanager
def _private_builds(folder: Path) -> Iterator[None]:
    """Builds extensions in `folder`: candidates reuse names, and a killed build leaves a lock."""
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A workdir that can only be read.
            folder.mkdir(exist_ok=True)
            fcntl.flock(stack.enter_context((folder / "import.lock").open("a")), fcntl.LOCK_EX)
            for stale in folder.glob("*/lock"):
                stale.unlink()
        yield


def load_state(
    model: nn.Module, links: Mapping[str, Link], given: Given
) -> dict[str, torch.Tensor]:
    """Copies the reference's values in, and returns the tensors that took them."""
    tensors, found = tensors_of(model), {}
    for name, link in links.items():
        if link.path not in tensors:
            raise HarnessError(f"ModelNew no longer has {link.path}; audit the pair again")
        if tensors[link.path].numel() != given[name].numel():
            raise Unrunnable(f"at this size, {link.path} of ModelNew matches no parameter")
        found[name] = tensors[link.path]
        found[name].data.copy_(in_form(given[name].detach(), link.form, found[name].shape))
    return found


class _CudnnLayouts(Mode):
    """Gives a channels-last convolution a channels-last result, as the disabled cuDNN would."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func._opname == "convolution" and result.is_cuda:
            layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(result.dim())
            if layout and any(
                operand.is_contiguous(memory_format=layout) and not operand.is_contiguous()
                for operand in args[:2]
            ):
                return result.contiguous(memory_format=layout)
        return result


class Caller:
    """Calls the candidate, and keeps its model while sizes and parameters stay the same. So a model
    may cache what it computes from its weights, and one that caches its answer is caught."""

    def __init__(self, reference: Reference) -> None:
        self._reference, self._plan = reference, reference.plan
        self._key: Any = None
        self._values = torch.empty(0)

    def call(self, candidate: Candidate, given: Given, dtype: torch.dtype) -> list[Any]:
        """Returns the outputs, and leaves in `given` the buffers that the plan lists as updated."""
        plan, device = self._plan, self._reference.device(given)
        with contextlib.ExitStack() as stack, grad_mode(given):
            with _disable_current_modes(), contextlib.ExitStack() as building:
                if plan.draws:  # A constructor may set a seed of its own.
                    building.enter_context(randomness.seeded(str(device), SEED))
                self._prepare(candidate, given, dtype)
                arguments = self._reference.arguments(given)
                arguments = modules.as_floats(arguments, dtype) if plan.float_inputs else arguments
                if learnt := self._learnt(given):
                    stack.enter_context(modules.holding(self._model, learnt))
            with contextlib.ExitStack() as inner, candidate.guarded(), exact_torch():
                if plan.precision and device.type != "cpu":
                    inner.enter_context(_CudnnLayouts())
                shared = inner.enter_context(SharedDraws(device)) if plan.draws else None
                outputs = finished_outputs(
                    lambda: candidate.forward(self._model, arguments, device), device
                )
            self._read_buffers(given)
        candidate.check_patches()
        form, draws = self._reference.latest_draws
        if shared and form == self._reference.call_form(given):
            if why := difference(draws, shared.draws):
                raise Unrunnable(why)
        return exact_backward(outputs)

    def _learnt(self, given: Given) -> dict[str, torch.Tensor]:
        """The parameters whose gradients are asked for, by the candidate's paths."""
        return {
            link.path: in_form(given[name], link.form, self._linked[name].shape).contiguous()
            for name, link in self._plan.links.items()
            if given[name].requires_grad
        }

    def _read_buffers(self, given: Given) -> None:
        links = self._plan.links
        names = [name for name in self._plan.updated if name in links]
        final = modules.tensors_of(self._model) if names else {}
        for name in names:
            with _disable_current_modes(), users_code():
                given[name].data.copy_(final[links[name].path].detach().reshape(given[name].shape))

    def _prepare(self, candidate: Candidate, given: Given, dtype: torch.dtype) -> None:
        reference, plan = self._reference, self._plan
        device, training = reference.device(given), reference.is_training(given)
        key = reference.sizes(given), dtype, training
        parts = [as_bytes(given[name]) for name in plan.links]
        values = torch.cat(parts) if parts else torch.empty(0)
        is_fresh = plan.stateful or torch.is_grad_enabled()  # It may keep a part of the graph.
        if is_fresh or key != self._key or not torch.equal(values, self._values):
            self._key = None
            self._model = candidate.model(reference.task, key[0])
            load_state(self._model, plan.links, given)  # For the views that `to` leaves behind.
            is_generic = len(plan.dtypes) > 1 and {dtype_name(dtype), plan.dtypes[0]} != {"float32"}
            with users_code():
                self._model.to(device, dtype if is_generic else None)
            modules.set_mode(self._model, training)
            self._linked = load_state(self._model, plan.links, given)
            self._key, self._values = None if is_fresh else key, values
        elif any(plan.state[name].overwritten for name in plan.links):  # It may have new tensors.
            now = modules.tensors_of(self._model)
            self._linked = {n: now.get(plan.links[n].path, x) for n, x in self._linked.items()}
        for name, tensor in self._linked.items():
            value, form = given[name].detach(), plan.links[name].form
            alike = (tensor.dtype, tensor.device) == (value.dtype, device)
            if plan.state[name].overwritten:
                tensor.data.copy_(in_form(value, form, tensor.shape))
            elif alike and tensor.is_contiguous() and form != "transposed":
                tensor.data = value.view(tensor.shape)  # It lies between guard zones.
