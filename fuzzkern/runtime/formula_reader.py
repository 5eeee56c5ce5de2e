"""Reads a function's `Formulas` from its source, and makes the source note their values.

A variable stands for the expression that was assigned to it, as long as only one assignment can
have been the last. Anything else is an input, whose value is noted when it is computed.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from fuzzkern.model.formulas import (
    CHECK,
    COMPARISONS,
    LOGIC,
    Formulas,
    Node,
    formulas_of,
    number_for,
)

Note = Callable[[ast.expr, int], ast.expr]
"""Makes an expression that notes the value of another as that of a node, and evaluates to it."""

_OPERATORS: dict[type, str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv"}
_OPERATORS |= {ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.LShift: "lshift", ast.RShift: "rshift"}
_OPERATORS |= {
    ast.BitAnd: "and_",
    ast.BitOr: "or_",
    ast.BitXor: "xor",
    ast.And: "and",
    ast.Or: "or",
}
_OPERATORS |= {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
_OPERATORS[ast.Pow] = "pow"
_FUNCTIONS = {
    **{(name, 2): name for name in ("min", "max", "cdiv", "gcd", "pow")},
    **{(name, 1): name for name in ("abs", "next_power_of_2", "bit_length")},
    **{(name, 1): name for name in ("floor", "ceil", "sqrt", "log2")},
    **{("minimum", 2): "min", ("maximum", 2): "max", ("int", 1): "trunc", ("round", 1): "rint"},
}
"""By name and number of arguments. A wrong guess is noticed, since operands are noted too."""
_MODULES = ("tl", "triton", "math", "torch", "libdevice")
_UNCHANGED = (
    "to",
    "cast",
    "item",
    "float",
    "long",
    "any",
    "all",
    "bool",
    "multiple_of",
    "contiguous",
)
"""Calls whose first argument can stand for their result."""
_NARROW_INTEGER = re.compile(r"uint|int(1|8|16)\b")
"""A cast to such a type may change a number."""
_MEASURED = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sum", "cumsum", "dot")
_SELECTIONS = ("max", "argmax")
_MASK_POSITIONS = {"load": 1, "store": 2}
_LEAVING = (ast.Return, ast.Raise, ast.Continue, ast.Break)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LONGEST_SOURCE = 80


def read_formulas(
    definition: ast.FunctionDef, name: str, note: Note, *, is_kernel: bool, first_line: int = 1
) -> Formulas:
    """Changes the definition. `first_line` is the line of the file that its tree numbers 1."""
    reader = _Reader(definition, is_kernel, first_line - 1)
    kept = reader.needed()
    position = {old: new for new, old in enumerate(kept)} | {-1: -1}
    nodes = [reader.nodes[old] for old in kept]
    editor = _Editor(note)
    for old in kept:
        for is_after, place, variable in reader.places.get(old, ()):
            if is_after:
                editor.after.setdefault(place, []).append((position[old], variable))
            else:
                editor.around.setdefault(place, []).append(position[old])
    editor.visit(definition)
    ast.fix_missing_locations(definition)
    return formulas_of(
        name,
        ((n.op, map(position.get, n.args), n.line, position[n.guard], n.about) for n in nodes),
    )


class _Editor(ast.NodeTransformer):
    def __init__(self, note: Note) -> None:
        self._note = note
        self.around: dict[ast.AST, list[int]] = {}
        """Nodes that take the value of an expression."""
        self.after: dict[ast.AST, list[tuple[int, str]]] = {}
        """Nodes that take the value of a variable, once a statement has bound it."""

    def visit(self, node: ast.AST) -> Any:
        changed: Any = self.generic_visit(node)
        for index in self.around.get(node, ()):
            changed = ast.copy_location(self._note(changed, index), node)
        notes = [
            ast.copy_location(ast.Expr(self._note(ast.Name(variable, ast.Load()), index)), node)
            for index, variable in self.after.get(node, ())
        ]
        if isinstance(node, ast.FunctionDef | ast.For):
            has_text = isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None
            node.body[has_text:has_text] = [ast.copy_location(n, node.body[0]) for n in notes]
            return node
        return [changed, *notes] if notes else changed


class _Reader:
    def __init__(self, definition: ast.FunctionDef, is_kernel: bool, lines_above: int) -> None:
        self.nodes: list[Node] = []
        self.places: dict[int, list[tuple[bool, ast.AST, str]]] = {}
        self._roots: list[int] = []
        self._is_kernel, self._lines_above = is_kernel, lines_above
        self._variables: dict[str, int] = {}
        self._guard = -1
        parameters = [node.arg for node in ast.walk(definition) if isinstance(node, ast.arg)]
        self._locals = {*parameters, *_assigned([definition])}
        self._function(definition)

    def needed(self) -> list[int]:
        """The nodes that a comparison, a branch, a loop or a mask depends on, in order."""
        needed = set(self._roots)
        for index in reversed(range(len(self.nodes))):
            if index in needed:
                needed.update(self.nodes[index].args, [self.nodes[index].guard])
        return sorted(needed - {-1})

    def _add(self, op: str, args: Iterable[int], at: Any = None, about: Any = "") -> int:
        line = at.lineno + self._lines_above if at else 0
        args = tuple(args)
        self.nodes.append(Node(op, args, line, self._guard, about))
        return len(self.nodes) - 1

    def _root(self, index: int) -> int:
        self._roots.append(index)
        return index

    def _noted(self, op: str, args: Iterable[int], at: ast.expr, about: Any = "") -> int:
        self.places[index := self._add(op, args, at, about)] = [(False, at, "")]
        return index

    def _input(self, at: ast.expr) -> int:
        return self._noted("input", (), at, ast.unparse(at)[:_LONGEST_SOURCE])

    def _bind(self, name: str, at: ast.AST, about: Any, op: str = "input", args: Any = ()) -> None:
        about = about[:_LONGEST_SOURCE] if op == "input" else about
        index = self._variables[name] = self._add(op, args, at, about)
        self.places[index] = [(True, at, name)]

    def _forget(self, parts: Iterable[ast.AST]) -> None:
        for name in _assigned(parts):
            self._variables.pop(name, None)

    def _given(self, condition: int, is_true: bool = True) -> int:
        """The present guard, and a further condition."""
        condition = condition if is_true else self._add("not", [condition])
        return condition if self._guard < 0 else self._add("and", [self._guard, condition])

    @contextlib.contextmanager
    def _perhaps(self, guard: int | None = None) -> Iterator[None]:
        """For code that may not run: what it learns of variables does not outlast it."""
        before = dict(self._variables), self._guard
        self._guard = self._guard if guard is None else guard
        yield
        self._variables, self._guard = before

    @contextlib.contextmanager
    def _checking(self, only_raises: bool) -> Iterator[None]:
        """Marks the comparisons and tests that the block reads."""
        first = len(self.nodes)
        yield
        for index, node in enumerate(self.nodes[first:] if only_raises else (), first):
            if node.op in ("test", *COMPARISONS):
                self.nodes[index] = node._replace(about=CHECK)

    # Statements

    def _function(self, definition: ast.FunctionDef) -> None:
        given = definition.args
        self._variables = {}
        for position, each in enumerate((*given.posonlyargs, *given.args, *given.kwonlyargs)):
            self._bind(each.arg, definition, f"{position} {each.arg}", "parameter")
        self._block(definition.body)

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(statement, target, value)
                case ast.AugAssign(ast.Name(name), operator, value):
                    right = self._value(value)
                    if name in self._variables and type(operator) in _OPERATORS:
                        left = self._variables[name]
                        self._variables[name] = self._binary(operator, left, right, statement)
                    else:
                        self._bind(name, statement, name)
                case ast.If():
                    self._if(statement)
                case ast.For() | ast.While():
                    self._loop(statement)
                case ast.Assert(test):
                    with self._perhaps(), self._checking(True):  # `python -O` may skip it.
                        self._value(test)
                case ast.Return(ast.Tuple(items)) if self._is_kernel:
                    self._root(self._add("return", map(self._value, items), about="tuple"))
                case ast.Return(ast.expr() as value) if self._is_kernel:
                    self._root(self._add("return", [self._value(value)]))
                case ast.FunctionDef(decorator_list=[]) if not self._is_kernel:
                    with self._perhaps():
                        self._function(statement)
                    self._forget([statement])
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.AnnAssign():
                    self._forget([statement])
                case _:
                    self._other_statement(statement)

    def _other_statement(self, statement: ast.AST) -> None:
        for _, part in ast.iter_fields(statement):
            parts = part if isinstance(part, list) else [part]
            if parts and isinstance(parts[0], ast.stmt):
                self._forget([statement])
                with self._perhaps():
                    self._block(parts)
                continue
            for each in parts:
                if isinstance(each, ast.ExceptHandler | ast.match_case):
                    self._forget([statement])
                    with self._perhaps():
                        self._block(each.body)
                elif isinstance(each, ast.expr):
                    self._value(each)
        self._forget([statement])

    def _assign(self, statement: ast.stmt, target: ast.expr, value: ast.expr) -> None:
        pairs = list(_paired(target, value))
        found = [self._value(part) for _, part in pairs]
        self._forget([statement])
        for (part, source), index in zip(pairs, found, strict=True):
            if isinstance(part, ast.Name):
                self._variables[part.id] = index
            elif self.nodes[index].op == "result" and (names := _plain_names(part)):
                for position, name in enumerate(names):
                    self._bind(name, statement, position, "result", self.nodes[index].args)
            else:
                for name in _assigned([part]):
                    self._bind(name, statement, ast.unparse(source))

    def _test(self, branch: ast.If | ast.IfExp | ast.While) -> int:
        condition, about = self._value(branch.test), "while" * isinstance(branch, ast.While)
        if isinstance(branch.test, ast.Constant):
            return condition
        self.places[index := self._add("test", [condition], branch, about)] = [
            (False, branch.test, "")
        ]
        return self._root(index)

    def _if(self, statement: ast.If) -> None:
        with self._checking(isinstance(statement.body[-1], ast.Raise) and not statement.orelse):
            test = self._test(statement)
        staying = []
        for arm, is_true in ((statement.body, True), (statement.orelse, False)):
            with self._perhaps(self._given(test, is_true)):
                self._block(arm)
                if not (arm and isinstance(arm[-1], _LEAVING)):
                    staying.append((self._variables, self._guard))
        if len(staying) == 1:
            self._variables, self._guard = staying[0]
        else:
            self._forget([statement])

    def _loop(self, loop: ast.For | ast.While) -> None:
        guard, bounds = self._guard, None
        if isinstance(loop, ast.While):
            self._forget([loop])
            guard = self._given(self._test(loop))
        elif bounds := self._range(loop.iter):
            guard = self._given(self._root(self._add("trips", bounds, loop)))
        else:
            self._value(loop.iter)
        self._forget([loop])
        with self._perhaps(guard):
            if bounds and isinstance(loop, ast.For) and isinstance(loop.target, ast.Name):
                self._bind(loop.target.id, loop, loop.target.id, "loop", bounds)
            elif isinstance(loop, ast.For):
                for name in _assigned([loop.target]):
                    self._bind(name, loop, ast.unparse(loop.iter))
            self._block(loop.body)
        with self._perhaps():
            self._block(loop.orelse)

    def _range(self, call: ast.expr) -> list[int] | None:
        """The start, the end and the step."""
        if not isinstance(call, ast.Call) or not _called(call).endswith("range"):
            return None
        keywords = {keyword.arg for keyword in call.keywords}
        if not 1 <= len(call.args) <= 3 or _has_stars(call) or keywords & {"arg2", "step", None}:
            return None
        bounds = [self._operand(bound) for bound in call.args]
        bounds = [self._constant(0), *bounds] if len(bounds) == 1 else bounds
        return [*bounds, self._constant(1)][:3]

    # Expressions

    def _constant(self, value: float) -> int:
        return self._add("constant", (), about=value)

    def _operand(self, node: ast.expr) -> int:
        index = self._value(node)
        return index if isinstance(node, ast.Constant) else self._noted("operand", [index], node)

    def _is_boolean(self, index: int) -> bool:
        return self.nodes[index].op in (*COMPARISONS, *LOGIC)

    def _binary(self, operator: ast.operator, left: int, right: int, at: ast.AST) -> int:
        op = _OPERATORS[type(operator)]
        if op in ("and_", "or_") and (self._is_boolean(left) or self._is_boolean(right)):
            return self._root(self._add(op.removesuffix("_"), [left, right], at))
        index = self._add(op, [left, right], at)
        return index if self._is_kernel else self._root(index)

    def _value(self, node: ast.expr) -> int:
        match node:
            case ast.Constant(value) if abs(number := number_for(value)) < float("inf"):
                return self._constant(number)
            case ast.Name(name, ast.Load()):
                if name not in self._variables:
                    op = "input" if name in self._locals else "global"
                    self._variables[name] = self._noted(op, (), node, name)
                return self._variables[name]
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                index = self._binary(operator, self._value(left), self._value(right), node)
                if self._is_kernel and isinstance(operator, ast.Div):
                    self._root(self._noted("magnitude", (), node))
                return index
            case ast.UnaryOp(operator, operand):
                index = self._value(operand)
                if isinstance(operator, ast.USub):
                    return self._add("neg", [index], node)
                if isinstance(operator, ast.Not) or self._is_boolean(index):
                    return self._add("not", [index], node)
                return self._input(node)
            case ast.BoolOp(operator, [first, *others]):
                return self._joined(_OPERATORS[type(operator)], self._value(first), others, node)
            case ast.Compare():
                return self._compare(node)
            case ast.IfExp(_, body, orelse):
                condition = self._test(node)
                for arm, is_true in ((body, True), (orelse, False)):
                    with self._perhaps(self._given(condition, is_true)):
                        self._value(arm)
                return self._input(node)
            case ast.Call():
                return self._call(node)
            case ast.Attribute(_, "dtype" | "element_ty", ast.Load()) if self._is_kernel:
                return self._noted("static", (), node, "dtype")
            case ast.Attribute(ctx=ast.Load()) if _is_module(node):
                return self._noted("global", (), node, node.attr)
            case ast.Subscript(value, index, ast.Load()) if _only_adds_axes(index):
                return self._value(value)
        self._inside(node)
        is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        if is_read and not isinstance(node, ast.Starred | ast.Slice):
            return self._input(node)
        return self._add("input", ())

    def _inside(self, node: ast.AST) -> None:
        """Looks for comparisons in an expression that has no formula."""
        if isinstance(node, ast.JoinedStr) or (
            self._is_kernel and isinstance(node, (ast.Lambda, *_COMPREHENSIONS))
        ):
            return
        if isinstance(node, (ast.Lambda, *_COMPREHENSIONS)):
            with self._perhaps():
                self._variables = {}
                for part in getattr(node, "generators", ()):
                    for condition in part.ifs:
                        self._value(condition)
                for field in ("body", "elt", "value"):
                    if hasattr(node, field):
                        self._value(getattr(node, field))
        else:
            for part in ast.iter_child_nodes(node):
                if isinstance(part, ast.expr):
                    self._value(part)
        if isinstance(node, (ast.NamedExpr, *_COMPREHENSIONS)):
            self._forget([node])

    def _joined(self, op: str, index: int, others: Sequence[ast.expr], at: ast.expr) -> int:
        """Python stops at the first operand that decides. A kernel does so only at a constant."""
        with self._perhaps():
            for other in others:
                outer = self._guard
                self._guard = outer if self._is_kernel else self._given(index, op == "and")
                right, self._guard = self._value(other), outer
                index = self._root(self._add(op, [index, right], at))
        return index

    def _compare(self, node: ast.Compare) -> int:
        match node.ops, node.comparators:
            case [ast.In() | ast.NotIn() as op], [
                ast.Tuple(items) | ast.List(items) | ast.Set(items)
            ]:
                if items and not any(isinstance(item, ast.Starred) for item in items):
                    return self._among(node, items, isinstance(op, ast.In))
            case [ast.Eq() | ast.NotEq() as op], [ast.Tuple(items)] if not self._is_kernel:
                if items and not any(isinstance(item, ast.Starred) for item in items):
                    return self._same_items(node, items, isinstance(op, ast.Eq))
        if not all(type(op) in _OPERATORS for op in node.ops):
            self._inside(node)
            is_static = self._is_kernel and isinstance(node.ops[0], ast.Is | ast.IsNot)
            return self._noted("static", (), node) if is_static else self._input(node)
        left, whole = self._operand(node.left), None
        with self._perhaps():
            for operator, comparator in zip(node.ops, node.comparators, strict=True):
                right = self._operand(comparator)
                link = self._root(self._add(_OPERATORS[type(operator)], [left, right], node))
                whole = link if whole is None else self._root(self._add("and", [whole, link], node))
                left = right
        assert whole is not None
        return whole

    def _among(self, node: ast.Compare, items: Sequence[ast.expr], is_in: bool) -> int:
        left = self._operand(node.left)
        whole, *others = [self._root(self._add("eq", [left, self._value(i)], node)) for i in items]
        for other in others:
            whole = self._add("or", [whole, other])
        return whole if is_in else self._add("not", [whole], node)

    def _same_items(self, node: ast.Compare, items: Sequence[ast.expr], is_equal: bool) -> int:
        """A comparison with a tuple, as in `x.shape == (2, n)`."""
        self._inside(node.left)
        source, whole = ast.unparse(node.left)[:_LONGEST_SOURCE], -1
        for position, item in enumerate(items):
            left = self._noted("item", [self._constant(position)], node.left, source)
            link = self._root(self._add("eq", [left, self._operand(item)], node))
            whole = self._root(self._add("and", [whole, link], node)) if position else link
        return whole if is_equal else self._add("not", [whole], node)

    def _call(self, call: ast.Call) -> int:
        name, owner = _called(call), getattr(call.func, "value", None)
        is_method = isinstance(call.func, ast.Attribute) and not _is_module(owner)
        parts = [owner, *call.args] if is_method and owner else call.args
        if not isinstance(call.func, ast.Name | ast.Attribute):
            self._value(call.func)
        args = [self._value(part) for part in parts]
        keywords = {keyword.arg: self._value(keyword.value) for keyword in call.keywords}
        if _has_stars(call):
            return self._input(call)
        if self._is_kernel and (index := self._builtin(call, parts, args, keywords)) is not None:
            return index
        is_reduction = name in ("min", "max") and isinstance(call.func, ast.Attribute)
        if (op := _FUNCTIONS.get((name, len(args)))) and not (keywords or is_reduction):
            return (
                self._add(op, args, call)
                if self._is_kernel
                else self._root(self._add(op, args, call))
            )
        if name in ("sum", "count_nonzero") and args and self._is_boolean(args[0]):
            return self._noted("count", args[:1], call, ast.unparse(call)[:_LONGEST_SOURCE])
        if name == "float" and parts and isinstance(parts[0], ast.Constant):
            return self._noted("global", (), call)
        if name == "divmod" and len(args) == 2:
            for op in ("floordiv", "mod"):
                self._root(self._add(op, args, call))
        if (
            name in _UNCHANGED
            and args
            and not _NARROW_INTEGER.search(" ".join(map(ast.unparse, call.args[-1:])))
        ):
            return args[0]
        is_helper = isinstance(call.func, ast.Name) and not hasattr(builtins, name)
        if self._is_kernel and is_helper and None not in keywords:
            about = " ".join([name, *map(str, keywords)])
            made = self._root(self._add("call", [*args, *keywords.values()], about=about))
            return self._noted("result", [made], call, None)
        return self._input(call)

    def _builtin(
        self, call: ast.Call, parts: Sequence[ast.expr], args: list[int], keywords: dict[Any, int]
    ) -> int | None:
        """Notes what `triton.language` is asked to do. Returns the call's node, if it has one."""
        name, given = _called(call), [*call.args, *(keyword.value for keyword in call.keywords)]
        if name == "arange" and len(args) == 2:
            return self._add("lanes", args, call)
        if name == "program_id" and given and isinstance(axis := given[0], ast.Constant):
            return self._noted("program", [self._add("grid", (), call)], call, axis.value)
        if (at := _MASK_POSITIONS.get(name, 2 if name.startswith("atomic_") else 0)) and args:
            mask = args[at] if at < len(args) else keywords.get("mask")
            if mask is not None and name != "atomic_cas":
                self._root(index := self._add("mask", [mask]))
                line = (call.func.end_lineno or call.lineno) + self._lines_above
                self.nodes[index] = self.nodes[index]._replace(line=line)
        if name in _MEASURED and parts:
            terms = [self._noted("terms", (), parts[0])] if name == "sum" else []
            self._root(self._noted("magnitude", terms, call))
        elif name in _SELECTIONS and parts and isinstance(call.func, ast.Attribute):
            self._root(self._noted("ties", (), parts[0]))
        return None


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _has_stars(call: ast.Call) -> bool:
    return any(isinstance(arg, ast.Starred) for arg in call.args)


def _is_module(node: ast.AST | None) -> bool:
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name) and node.id in _MODULES


def _only_adds_axes(index: ast.expr) -> bool:
    items = index.elts if isinstance(index, ast.Tuple) else [index]
    return all(ast.unparse(item) in (":", "None") for item in items)


def _paired(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Splits `a, b = x, y` into its parts."""
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        has_stars = any(isinstance(part, ast.Starred) for part in (*target.elts, *value.elts))
        if len(target.elts) == len(value.elts) and not has_stars:
            for pair in zip(target.elts, value.elts, strict=True):
                yield from _paired(*pair)
            return
    yield target, value


def _plain_names(target: ast.expr) -> list[str]:
    """Those of `a, b`. Empty for any other target."""
    names = [getattr(part, "id", "") for part in getattr(target, "elts", ())]
    return names if all(names) else []


def _assigned(parts: Iterable[ast.AST]) -> list[str]:
    """The names that are bound or deleted anywhere inside, in a fixed order."""
    names = []
    for node in (node for part in parts for node in ast.walk(part)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(name := getattr(node, "name", None), str):
            names.append(name)
    return list(dict.fromkeys(names))
