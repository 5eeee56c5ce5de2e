"""`fk.module`: a target from a pair of `nn.Module`s."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from fuzzkern.errors import HarnessError
from fuzzkern.harness import checks
from fuzzkern.harness.target import Target, target
from fuzzkern.inputs.base import InputType
from fuzzkern.inputs.choice import choice
from fuzzkern.inputs.size import SizeInput
from fuzzkern.model.dtypes import DEFAULT_DTYPES, dtype_name, is_narrow
from fuzzkern.model.names import unknown
from fuzzkern.synth import module_links, module_state, modules
from fuzzkern.synth.module_call import StateMismatch, call_module
from fuzzkern.synth.module_state import STATISTICS, Builder, Sample, input_name
from fuzzkern.synth.reference import TRAINING

Make = Callable[..., nn.Module]
_DOMAIN_OPTIONS = ("dims", "dtypes", "where", "nominal")


def module(
    make: Make,
    reference: Make | None,
    *,
    inputs: Mapping[str, InputType],
    name: str | None = None,
    parameters: Mapping[str, str | Callable[..., Any]] | None = None,
    fixed: Iterable[str] = (),
    training: bool | None = None,
    parameter_dtype: object = None,
    parameter_grad: bool = True,
    **options: Any,
) -> Target:
    """A target that compares two modules, each built by a function of the dims that it names.

    `options` are those of `fk.target`. docs/modules.md explains the rest.
    """
    caller = inspect.stack(0)[1]
    for key in options.keys() - (allowed := inspect.signature(target).parameters.keys()):
        raise HarnessError(f"fk.module got an {unknown('argument', key, allowed)}")
    if not isinstance(parameters or {}, Mapping):
        raise HarnessError('parameters must be a dict, as in {"gamma": "weight"}')
    domain_options = {key: options[key] for key in _DOMAIN_OPTIONS if key in options}
    bare = target(reference=_nothing, inputs=inputs, name="module", **domain_options)(_nothing)
    makers = {"reference": reference, "kernel": make}
    makers |= {role: options.pop(role, None) for role in ("witness", "fast_reference")}
    builders = {
        role: Builder.of(maker, f"the {role}'s builder", bare.domain)
        for role, maker in makers.items()
        if maker is not None or role == "kernel"
    }
    model = next(iter(builders.values()))
    named = [*dict.fromkeys(key for builder in builders.values() for key in builder.names)]
    samples = module_state.sample(model, bare, named)
    pair = _Declaration(bare, model, samples, named)
    state = pair.state(checks.listed(fixed), parameter_dtype)
    functions, shared = {}, set()
    for role, builder in builders.items():
        stated = (parameters or {}) if role == "kernel" else {}
        links = pair.links(builder, state, stated)
        shared |= module_links.names_in(links) if role == "kernel" else set()
        functions[role] = builder, links
    state = {path: entry for path, entry in state.items() if input_name(path) in shared}
    calls = {
        role: functools.partial(
            call_module, builder.make, pair.wiring(builder, links, state, role != "kernel")
        )
        for role, (builder, links) in functions.items()
    }
    modes = choice(True, False) if training is None else choice(bool(training))
    declared = {**inputs, **{input_name(path): entry.spec for path, entry in state.items()}}
    declared |= {TRAINING: inputs.get(TRAINING, modes)}
    declared |= {key: SizeInput(key) for key in named if key not in inputs}
    learnt = [input_name(path) for path, entry in state.items() if entry.learns and parameter_grad]
    buffers = [input_name(path) for path, entry in state.items() if entry.is_buffer]
    dtypes = map(dtype_name, checks.listed(options.get("dtypes", DEFAULT_DTYPES)))
    # torch itself rounds what one layer of a half-precision module hands to the next.
    options.setdefault("precision", {dtype: "dtype" for dtype in dtypes if is_narrow(dtype)})
    for key, added in (("grad", learnt), ("inplace", buffers), ("rejects", [StateMismatch])):
        options[key] = [*checks.listed(options.get(key, ())), *added]
    kernel = calls.pop("kernel")
    title = type(builders["kernel"](samples[0].values)).__name__ if name is None else name
    kernel.__doc__ = f"The module {title}."
    options |= {"reference": None, **calls}
    made = target(inputs=declared, name=title, **options)(kernel)
    return replace(made, file=caller.filename, line=caller.lineno)


def _nothing(**inputs: Any) -> None:
    """Stands for kernel and reference while only the dims and inputs are of interest."""


@dataclass(frozen=True)
class _Entry:
    """A parameter or buffer of the reference."""

    spec: InputType
    is_buffer: bool
    learns: bool
    must_match: bool
    """If not, the other module may lack it, and the reference then keeps its own."""


@dataclass(frozen=True)
class _Declaration:
    """The harness's inputs, with the reference built at a few sizes."""

    bare: Target
    reference: Builder
    samples: list[Sample]
    named: list[str]
    """The dims and inputs that builders take."""

    def state(self, fixed: Collection[str], dtype: object) -> dict[str, _Entry]:
        """The reference's tensors that may be shared, by path."""
        holders = {path: at for at in reversed(self.samples) for path in at.tensors}
        for path in set(fixed) - holders.keys():
            raise HarnessError(
                f"fixed names an {unknown('tensor of the reference', path, holders)}"
            )
        updated, random = set(), set()
        for at in {id(at): at for at in holders.values()}.values():
            updated |= module_state.updated_buffers(at, self.reference, self.bare, self._forward)
            again = modules.tensors_of(self.reference(at.values, 0))
            random |= {p for p, x in at.tensors.items() if not modules.same_bits(x, again[p])}
        found, taken = {}, {TRAINING, *self.bare.domain.dims, *self.named}
        for path, at in holders.items():
            tensor, name = at.tensors[path], input_name(path)
            is_parameter = isinstance(tensor, nn.Parameter)
            is_saved = path in at.module.state_dict()
            varies = is_parameter or (is_saved and (path in updated or path.endswith(STATISTICS)))
            if path in fixed or not (is_saved or path in random):
                continue
            if name in taken:
                raise HarnessError(f"the name {name!r} is needed for the reference's {path}")
            taken.add(name)
            spec, must_match = self.bare.inputs.get(name), varies or path in random
            if spec is None and (shape := module_state.shape_of(path, self.samples)) is not None:
                spec = module_state.state_input(path, shape, at, self.reference, varies, dtype)
            if spec is not None:
                learns = is_parameter and tensor.requires_grad and spec.floating
                found[path] = _Entry(spec, not is_parameter, learns, must_match)
            elif must_match:
                raise HarnessError(
                    f"no formula of the dims gives the shape of the reference's {path};"
                    f' declare it among the inputs, as "{name}": fk.tensor(...)'
                )
        return found

    def links(
        self, builder: Builder, state: Mapping[str, _Entry], stated: Mapping[str, Any]
    ) -> module_links.Links:
        if builder is self.reference:
            return {path: input_name(path) for path in state}
        links = module_links.link(builder, self.reference, self.samples, state, stated)
        used = module_links.names_in(links)
        for path, entry in state.items():
            if entry.must_match and input_name(path) not in used:
                raise HarnessError(
                    f"it is not clear which tensor from {builder.role} is the reference's {path};"
                    f' say parameters={{"ITS_PATH": "{path}"}}, or fixed=["{path}"] if it has none'
                )
        return links

    def wiring(
        self, builder: Builder, links: module_links.Links, state: Mapping[str, _Entry], copies: bool
    ) -> dict[str, Any]:
        """The second argument of `call_module`. With `copies`, every buffer counts as updated."""
        shared = {input_name(path): entry for path, entry in state.items()}
        links = {p: s for p, s in links.items() if module_links.names_in({p: s}) <= shared.keys()}
        buffers = [p for p, s in links.items() if isinstance(s, str) and shared[s].is_buffer]
        positional, keywords = self._arguments(self._example(builder))
        return {
            "built_from": [*builder.names],
            "positional": positional,
            "keywords": keywords,
            "state": links,
            "buffers": buffers,
            "copies_buffers": copies,
        }

    def _example(self, builder: Builder) -> nn.Module:
        return builder(module_links.one_of_each_structure(self.samples, builder)[0].values)

    def _arguments(self, built: nn.Module) -> tuple[list[str], list[str]]:
        """The inputs that `forward` gets by position, and from the first it names on, by name."""
        signature = inspect.signature(built.forward)
        state = {input_name(path) for at in self.samples for path in at.tensors}
        options = {TRAINING, *self.named} - signature.parameters.keys()
        names = [name for name in self.bare.inputs if name not in state | options]
        count = next((at for at, name in enumerate(names) if name in signature.parameters), None)
        positional, keywords = names[:count], names[len(names[:count]) :]
        try:
            signature.bind(*positional, **dict.fromkeys(keywords))
        except TypeError as error:
            raise HarnessError(
                f"{type(built).__name__}.forward cannot take the inputs {', '.join(names)}: {error}"
            ) from None
        return positional, keywords

    def _forward(self, built: nn.Module, given: Mapping[str, Any]) -> Any:
        positional, keywords = self._arguments(built)
        return built(*(given[name] for name in positional), **{n: given[n] for n in keywords})
