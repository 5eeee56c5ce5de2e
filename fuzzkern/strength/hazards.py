"""The code that is never changed on a GPU: what ends a loop, and addresses that no probe checks.

Nothing can stop a kernel that spins, and a loop to a garbage bound is as bad.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from fuzzkern.strength.program import Access, Program, called

_UNCHECKED = ("make_block_ptr", "make_tensor_descriptor", "advance", "pointer_type")
_BOTH = frozenset(("int", "float"))


class Hazards:
    def __init__(self, program: Program, strays_are_waived: bool = False) -> None:
        """A kernel whose stray accesses are waived runs without probes even so."""
        self._program, self._strays_are_waived = program, strays_are_waived
        seeds = [*self._loop_controls(), *self._unchecked_addresses()]
        self._feeding = self._closure(
            feeder for seed in seeds for feeder in self._inputs(seed, is_seed=True)
        )
        self._seeds = {part for seed in seeds for part in ast.walk(seed)}

    def forbids(self, node: ast.AST, shortens_a_loop: bool = False) -> bool:
        """A `for` loop's own bounds may lose a trip, unless another loop depends on them."""
        forbidden = self._feeding if shortens_a_loop else self._feeding | self._seeds
        return any(part in forbidden for part in ast.walk(node) if part in self._program.owner)

    def _loop_controls(self) -> Iterator[ast.AST]:
        for node in self._program.nodes():
            if isinstance(node, ast.For):
                yield node.iter
            elif isinstance(node, ast.While):
                yield node.test
            elif called(node) == "atomic_poll":
                yield node

    def _unchecked_addresses(self) -> Iterator[ast.AST]:
        program = self._program
        makers = {node for node in program.nodes() if called(node) in _UNCHECKED}
        yield from (node for node in makers if called(node) != "pointer_type")
        if self._strays_are_waived:  # A branch may be all that keeps an access in bounds.
            yield from (n.test for n in program.nodes() if isinstance(n, ast.If | ast.IfExp))
        for call, access in program.accesses.items():
            assert isinstance(call, ast.Call)
            is_method = access.pointer is getattr(call.func, "value", None)
            checks = [each.value for each in call.keywords if each.arg == "boundary_check"]
            is_unchecked = self._strays_are_waived or is_method or checks
            if is_unchecked or not makers.isdisjoint(program.slice([access.pointer])):
                offsets = call.args[:1] if is_method else []
                yield from filter(None, (access.pointer, access.mask, *checks, *offsets))

    def _inputs(self, node: ast.AST, is_seed: bool = False) -> Iterator[ast.AST]:
        """What decides the node's value, besides its own text."""
        program = self._program
        for part in ast.walk(node):
            if part in program.owner:
                yield from program.feeders(part)
            if (access := program.accesses.get(part)) and access.reads:
                yield from self._stores_seen_by(access)
        # A guard may be all that keeps a loop from a bound that was never written.
        is_loaded = not program.accesses.keys().isdisjoint(program.slice([node]))
        if not is_seed or is_loaded or isinstance(program.parent[node], ast.While):
            if not is_seed or isinstance(program.parent[node], ast.For | ast.While):
                yield from self._guards(node, with_returns=is_seed or node in program.accesses)

    def _closure(self, nodes: Iterator[ast.AST]) -> set[ast.AST]:
        done, stack = set[ast.AST](), list(nodes)
        while stack:
            if (node := stack.pop()) not in done:
                done.add(node)
                stack += self._inputs(node)
        return {part for node in done for part in ast.walk(node)}

    def _guards(self, node: ast.AST, with_returns: bool) -> Iterator[ast.AST]:
        """The conditions and loops round it; `with_returns`, all else that can skip it."""
        program, key = self._program, self._program.owner[node]
        places = [node]
        if with_returns:
            places += (part for part in program.nodes(key) if isinstance(part, ast.Return))
        for place in places:
            for outer in program.ancestors(place):
                if isinstance(outer, ast.If | ast.IfExp | ast.While | ast.For):
                    control = outer.iter if isinstance(outer, ast.For) else outer.test
                    yield from [control] * (control is not node)
        for use in program.uses[key] if with_returns else ():
            if program.owner[use] != key:
                yield from self._guards(use, with_returns)
                yield from [program.parent[use]] * (node in program.accesses)

    def _stores_seen_by(self, read: Access) -> Iterator[ast.AST]:
        """Any kernel may have written what is read, so all stores of such elements count."""
        kinds = self._kinds(read) or {"int"}
        for call, access in self._program.accesses.items():
            if access.writes and kinds & (self._kinds(access) or _BOTH):
                yield call

    def _kinds(self, access: Access) -> set[str]:
        program = self._program
        names = (n for n in program.slice([access.pointer], exact=True) if isinstance(n, ast.Name))
        kinds = (program.sources[program.owner[name]].pointers.get(name.id) for name in names)
        return set(filter(None, kinds))
