"""Replacing the generator's placeholders with the added parameters, and with bounds checks.

An access is checked against the one tensor that its pointer comes from, which costs a comparison a
lane however many tensors there are. Without a single such tensor it is not checked.
"""

from __future__ import annotations

from typing import Any

import triton.language as tl
from triton._C.libtriton import ir, passes

from fuzzkern.backends.triton.instrument.generator import PLACEHOLDER, Probes
from fuzzkern.backends.triton.instrument.layout import PARAMETERS
from fuzzkern.backends.triton.instrument.operands import words_of_program
from fuzzkern.backends.triton.instrument.origins import Origins


def link(module: Any, probes: Probes, pointer_count: int) -> None:
    function, emit = probes.kernel.fn, probes.kernel.emit
    arguments = [function.args(i) for i in range(function.get_num_args())]
    pointers = [value.id() for value in arguments if str(value.get_type()).startswith("!tt.ptr")]
    if len(pointers) != pointer_count:
        raise ValueError("its pointer parameters do not match its signature")
    added = [tl.tensor(v, tl.int64) for v in arguments[-len(PARAMETERS) - 2 * pointer_count :]]
    named, extents = dict(zip(PARAMETERS, added, strict=False)), added[len(PARAMETERS) :]

    def checked(operation: Any, access: int, origin: int) -> Any:
        kind = probes.pointer_types[access]
        addresses = tl.tensor(operation.get_operand(0), kind)
        lanes = kind.with_element_ty(tl.int1) if kind.is_block() else tl.int1
        mask = tl.tensor(operation.get_operand(1), lanes)
        emit.builder.set_insertion_point_after(operation)
        strays, address = emit.outlier(addresses, mask, *extents[2 * origin : 2 * origin + 2])
        emit.record(strays, named["stray"], named["launch"], (access, origin, address))
        return emit.semantic.and_(mask, emit.semantic.not_(strays)).handle

    operations = _inlined(module, probes.kernel.function_name)
    origins = Origins(operations)
    emit.builder.set_insertion_point_to_start(probes.entry)
    named["words"] = words_of_program(emit, named["words"])
    for operation in filter(_placeholder, operations):
        name = _placeholder(operation)
        if name in named:
            value = named[name].handle
        elif (origin := origins.only(operation.get_operand(0))) in pointers:
            value = checked(operation, int(name), pointers.index(origin))
        else:
            value = operation.get_operand(1)
        operation.get_result(0).replace_all_uses_with(value)
    if not module.verify():
        raise ValueError("the probes made its IR invalid")


def _inlined(module: Any, kernel: str) -> list[Any]:
    """The operations of the kernel, once its calls are inlined."""
    manager = ir.pass_manager(module.context)
    passes.common.add_inliner(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "fuzzkern_inline")

    operations: list[Any] = []
    module.walk(operations.append)
    found: list[Any] = []
    body: list[Any] = []
    for operation in operations:
        if operation.get_name() != "tt.func":
            body.append(operation)
            continue
        if operation.get_str_attr("sym_name") == kernel:
            found = body
        elif any(map(_placeholder, body)):
            raise ValueError("it calls a function that Triton cannot inline")
        body = []
    return found


def _placeholder(operation: Any) -> str:
    if operation.get_name() != "tt.elementwise_inline_asm":
        return ""
    text = operation.get_str_attr("asm_string")
    return text.removeprefix(PLACEHOLDER) if text.startswith(PLACEHOLDER) else ""
