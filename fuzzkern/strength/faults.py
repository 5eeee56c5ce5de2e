"""The kinds of fault that are planted. A new kind is one function and one row of `FAULTS`.

Each takes a node, and yields the nodes to replace, each with its new text.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from functools import cached_property

from fuzzkern.strength.program import Program, argument, called, names_in

Changes = Iterator[tuple[ast.expr | ast.stmt, str]]
_NEIGHBOURS = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
_SIGNS = {ast.Add: ast.Sub, ast.Sub: ast.Add}
_text = ast.unparse


class Code(Program):
    """A program, with the roles that its expressions play."""

    @cached_property
    def addresses(self) -> set[ast.AST]:
        """The expressions that pointers are computed from."""
        return self.slice(access.pointer for access in self.accesses.values())

    @cached_property
    def indices(self) -> set[ast.AST]:
        """Those, and the expressions that masks and loop bounds are computed from."""
        masks = [access.mask for access in self.accesses.values() if access.mask]
        bounds = [node.iter for node in self.nodes() if isinstance(node, ast.For)]
        return self.addresses | self.slice([*masks, *bounds])

    def strides(self, key: str) -> list[str]:
        """The parameters that scale an index: those named so, or else all that do at run time."""
        factors = {
            side.id
            for node in self.nodes(key)
            if _scales(node) and node in self.addresses
            for side in ast.iter_child_nodes(node)
            if isinstance(side, ast.Name)
        }
        scaling = [each for each in self.parameters(key) if each.arg in factors]
        named = [each.arg for each in scaling if "stride" in each.arg.lower()]
        return named or [each.arg for each in scaling if not _is_constexpr(each)]

    def is_in_a_loop(self, node: ast.AST) -> bool:
        return any(isinstance(outer, ast.For | ast.While) for outer in self.ancestors(node))

    def module(self, node: ast.AST) -> str:
        """What the node's function calls `triton.language`."""
        calls = (n for n in self.nodes(self.owner[node]) if isinstance(n, ast.Call))
        usual = ("load", "store", "zeros", "full", "arange", "program_id", "sum", "dot")
        functions = (call.func for call in calls if called(call) in usual)
        owners = (f.value for f in functions if isinstance(f, ast.Attribute))
        return next((_text(owner) for owner in owners if not self.is_local(owner)), "tl")


def mask_dropped(node: ast.AST, code: Code) -> Changes:
    if (access := code.accesses.get(node)) is None:
        return
    if access.mask is not None:
        yield access.mask, "True"
    for keyword in access.call.keywords:
        if keyword.arg == "boundary_check" and _text(keyword.value) not in ("()", "[]"):
            yield keyword.value, "()"


def condition_dropped(node: ast.AST, code: Code) -> Changes:
    """One side of an `&`, or the condition of a `tl.where`."""
    if isinstance(node, ast.BinOp) and _is(node, ast.BitAnd):
        if not any(_is_constant(side) for side in (node.left, node.right)):
            yield node.left, "True"
            yield node.right, "True"
    if isinstance(node, ast.Call) and called(node) == "where" and len(node.args) == 3:
        yield node.args[0], str(not _is_constant(node.args[1]) or _is_constant(node.args[2]))


def off_by_one(node: ast.AST, code: Code) -> Changes:
    if isinstance(node, ast.Compare) and len(node.ops) == 1 and type(node.ops[0]) in _NEIGHBOURS:
        operator, bound = type(node.ops[0]), node.comparators[0]
        yield node, _text(ast.Compare(node.left, [_NEIGHBOURS[operator]()], [bound]))
        if operator is ast.Lt and node in code.indices:
            yield bound, _text(ast.BinOp(bound, ast.Sub(), ast.Constant(1)))
    if isinstance(node, ast.BinOp) and type(node.op) in _SIGNS and node in code.indices:
        if _text(node.right) == "1":
            yield node, _text(node.left)


def loop_cut_short(node: ast.AST, code: Code) -> Changes:
    """The end is one less, or the loop leaves out a last, partial block."""
    loop = node.iter if isinstance(node, ast.For) else None
    if not (isinstance(loop, ast.Call) and called(loop).endswith("range") and loop.args):
        return
    end, step = loop.args[min(len(loop.args), 2) - 1], argument(loop, 2, "step")
    if step is None or not isinstance(step, ast.UnaryOp):
        yield end, _text(ast.BinOp(end, ast.Sub(), ast.Constant(1)))
    if step is not None and not _is_constant(step) and not isinstance(step, ast.UnaryOp):
        yield end, _text(ast.BinOp(ast.BinOp(end, ast.FloorDiv(), step), ast.Mult(), step))


def rounded_down(node: ast.AST, code: Code) -> Changes:
    if isinstance(node, ast.Call) and called(node) == "cdiv" and len(node.args) == 2:
        yield node, _text(ast.BinOp(node.args[0], ast.FloorDiv(), node.args[1]))


def stride_swapped(node: ast.AST, code: Code) -> Changes:
    """For the one that comes next among the parameters."""
    if isinstance(node, ast.Name) and _is_stride(node, code):
        if len(strides := code.strides(code.owner[node])) > 1:
            yield node, strides[(strides.index(node.id) + 1) % len(strides)]


def stride_dropped(node: ast.AST, code: Code) -> Changes:
    if isinstance(node, ast.Name) and _is_stride(node, code):
        yield node, "1"


def accumulator_narrowed(node: ast.AST, code: Code) -> Changes:
    """It is rounded to float16 at each trip. Its type stays, as the compiler demands."""
    if not (isinstance(node, ast.Assign | ast.AugAssign) and (name := _accumulator(node, code))):
        return
    starts = (getattr(w, "value", None) for w in code.writers(name) if w.lineno < node.lineno)
    if any(start and _is_a_float(start) for start in starts) or _is_a_float(node.value):
        total = node.value
        if isinstance(node, ast.AugAssign):
            total = ast.BinOp(ast.Name(name.id), node.op, total)
        rounded = f"({_text(total)}).to({code.module(node)}.float16)"
        yield node, f"{name.id} = {rounded}.to({name.id}.dtype)"


def accumulator_overwritten(node: ast.AST, code: Code) -> Changes:
    """A sum keeps its last term alone, a pointer stays where it is, or an atomic is a store."""
    if isinstance(node, ast.AugAssign) and (name := _accumulator(node, code, indices=True)):
        if node in code.indices:
            yield node, "pass"
        elif isinstance(node.op, ast.Add):
            zeros = f"{code.module(node)}.zeros_like({name.id})"
            yield node, f"{name.id} = {zeros} + ({_text(node.value)})"
    if isinstance(node, ast.Expr) and (access := code.accesses.get(node.value)):
        if access.operation in ("atomic_add", "atomic_max", "atomic_min"):
            if value := argument(access.call, 1, "val"):
                given = map(_text, filter(None, (access.pointer, value, access.mask)))
                yield node, f"{code.module(node)}.store({', '.join(given)})"


def upcast_dropped(node: ast.AST, code: Code) -> Changes:
    if operand := _cast_to(node, "float32"):
        assert isinstance(node, ast.Call)
        yield node, _text(operand)
    for keyword in node.keywords if isinstance(node, ast.Call) and called(node) == "dot" else ():
        if keyword.arg == "input_precision" and _text(keyword.value) != "'tf32'":
            yield keyword.value, "'tf32'"
        elif keyword.arg == "allow_tf32" and _text(keyword.value) != "True":
            yield keyword.value, "True"


def index_narrowed(node: ast.AST, code: Code) -> Changes:
    if (operand := _cast_to(node, "int64")) and node in code.addresses:
        assert isinstance(node, ast.Call)
        yield node, _text(operand)


def padding_changed(node: ast.AST, code: Code) -> Changes:
    """What masked lanes load, or where a running maximum or minimum starts."""
    if (access := code.accesses.get(node)) and access.operation == "load" and access.mask:
        if (other := argument(access.call, 2, "other")) is not None:
            yield other, "1" if _text(other) in ("0", "0.0") else "0"
    elif isinstance(node, ast.Call) and _text(node) in ("float('inf')", "float('-inf')"):
        if not any(outer in code.accesses for outer in code.ancestors(node)):
            yield node, "0.0"


def guard_dropped(node: ast.AST, code: Code) -> Changes:
    """An epsilon, a clamp, or the maximum that is subtracted before an exponential."""
    if isinstance(node, ast.BinOp) and _is(node, ast.Add):
        if any("eps" in name.lower() for name in names_in(node.right)) or _is_tiny(node.right):
            yield node, _text(node.left)
    if not isinstance(node, ast.Call):
        return
    if called(node) in ("maximum", "minimum", "max", "min", "clamp") and len(node.args) > 1:
        is_reduction = called(node) in ("max", "min") and isinstance(node.func, ast.Attribute)
        if not is_reduction and not _is_constant(node.args[0]):
            yield node, _text(node.args[0])
    if called(node) in ("max", "maximum") and not code.is_in_a_loop(node):
        if isinstance(code.parent[node], ast.Assign) and _feeds_an_exponential(node, code):
            yield node, f"{code.module(node)}.zeros_like({_text(node)})"


def store_dropped(node: ast.AST, code: Code) -> Changes:
    if isinstance(node, ast.Expr) and (access := code.accesses.get(node.value)) and access.writes:
        yield node, "pass"


def sign_flipped(node: ast.AST, code: Code) -> Changes:
    if isinstance(node, ast.BinOp | ast.AugAssign) and type(node.op) in _SIGNS:
        if node not in code.indices:
            flipped = _SIGNS[type(node.op)]()
            if isinstance(node, ast.BinOp):
                yield node, _text(ast.BinOp(node.left, flipped, node.right))
            else:
                yield node, _text(ast.AugAssign(node.target, flipped, node.value))


def factor_dropped(node: ast.AST, code: Code) -> Changes:
    if isinstance(node, ast.BinOp | ast.AugAssign) and _is(node, ast.Mult, ast.Div):
        if node not in code.indices:
            yield (node.right if isinstance(node, ast.BinOp) else node.value), "1"


FAULTS: dict[str, Callable[[ast.AST, Code], Changes]] = {
    "mask dropped": mask_dropped,
    "condition dropped": condition_dropped,
    "off by one": off_by_one,
    "loop cut short": loop_cut_short,
    "rounded down": rounded_down,
    "stride swapped": stride_swapped,
    "stride dropped": stride_dropped,
    "accumulator narrowed": accumulator_narrowed,
    "accumulator overwritten": accumulator_overwritten,
    "upcast dropped": upcast_dropped,
    "index narrowed": index_narrowed,
    "padding changed": padding_changed,
    "guard dropped": guard_dropped,
    "store dropped": store_dropped,
    "sign flipped": sign_flipped,
    "factor dropped": factor_dropped,
}


def _is(node: ast.AST, *operators: type) -> bool:
    return isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, operators)


def _scales(node: ast.AST) -> bool:
    """Whether it is a product of two values that are not constants."""
    sides = (node.left, node.right) if isinstance(node, ast.BinOp) else ()
    return bool(sides) and _is(node, ast.Mult) and not any(map(_is_constant, sides))


def _is_constant(node: ast.AST) -> bool:
    return set(names_in(node)) <= {"float"}


def _is_tiny(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) is float and 0 < node.value < 1e-3


def _is_constexpr(parameter: ast.arg) -> bool:
    return parameter.annotation is not None and "constexpr" in _text(parameter.annotation)


def _is_stride(name: ast.Name, code: Code) -> bool:
    is_factor = name in code.addresses and _scales(code.parent[name])
    return is_factor and name.id in code.strides(code.owner[name])


def _is_a_float(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return type(node.value) is float
    words = {getattr(part, "attr", "") for part in ast.walk(node)}
    return not words.isdisjoint(("float32", "float64", "dot", "exp", "exp2"))


def _accumulator(
    node: ast.Assign | ast.AugAssign, code: Code, indices: bool = False
) -> ast.Name | None:
    """The name that the statement adds to, if a loop carries it from trip to trip."""
    target = node.target if isinstance(node, ast.AugAssign) else node.targets[0]
    if not isinstance(target, ast.Name) or (node in code.indices and not indices):
        return None
    if isinstance(node, ast.AugAssign):
        adds = type(node.op) in _SIGNS
    else:
        is_sum = _is(node.value, ast.Add) or called(node.value) == "dot"
        adds = is_sum and target.id in names_in(node.value)
    loops = [outer for outer in code.ancestors(node) if isinstance(outer, ast.For | ast.While)]
    is_carried = loops and any(w.lineno < loops[0].lineno for w in code.writers(target))
    is_parameter = target.id in (each.arg for each in code.parameters(code.owner[node]))
    return target if adds and loops and (is_carried or is_parameter) else None


def _cast_to(node: ast.AST, dtype: str) -> ast.expr | None:
    """The operand of `x.to(dtype)`, `x.cast(dtype)` or `tl.cast(x, dtype)`."""
    if not (isinstance(node, ast.Call) and called(node) in ("to", "cast") and node.args):
        return None
    if not _text(node.args[-1]).endswith(f".{dtype}") or node.keywords:
        return None
    return node.args[0] if len(node.args) == 2 else getattr(node.func, "value", None)


def _feeds_an_exponential(node: ast.AST, code: Code) -> bool:
    calls = (n for n in code.nodes(code.owner[node]) if called(n) in ("exp", "exp2"))
    return node in code.slice(calls)
