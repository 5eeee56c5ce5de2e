"""The cases that wait for the compiler, and the order in which their kernels are compiled."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fuzzkern.errors import InternalError
from fuzzkern.model.builds import MissingBuild
from fuzzkern.model.case import Case
from fuzzkern.model.verdict import Verdict
from fuzzkern.workers.executor import WorkerExecutor

_BACKLOG = 256
"""Requests for each target. Past that, the least promising is dropped."""
_CASES_A_REQUEST = 4
"""Further cases that need the same build only count as demand for it."""


@dataclass(frozen=True)
class ColdCase:
    """A case that the search put off, because one of its kernels has yet to be compiled."""

    target: str
    case: Case
    new_executor: Callable[[], WorkerExecutor]
    """Gives a worker on the device, for when only running the case can compile its kernel."""
    judged: Callable[[Case, Verdict], None]
    failed: Callable[[InternalError], None] = lambda error: None
    builds: Sequence[MissingBuild] = ()
    is_start: bool = False
    """It is one that the search starts with: a seed, say, or an entry of the stored corpus."""


@dataclass(eq=False)
class Request:
    """The builds that one launch needs, and the cases that wait for them."""

    key: str
    cold: ColdCase
    cases: list[Case]
    paths: frozenset[str]
    hints: frozenset[str]
    demand: int = 1
    is_resumed: bool = False
    """One of its cases has had an earlier kernel compiled."""
    has_start: bool = False
    unfinished: int = 0
    is_declined: bool = False
    """A compile worker could not make one of its builds."""


@dataclass
class _Target:
    waiting: dict[str, Request] = field(default_factory=dict)
    """The one that was last asked for comes last."""
    started: dict[str, Request] = field(default_factory=dict)
    ready: deque[Case] = field(default_factory=deque)
    """The backlog bounds it, since only a search that takes these makes further requests."""
    given_back: deque[Case] = field(default_factory=lambda: deque(maxlen=_BACKLOG))
    traits: set[str] = field(default_factory=set)
    """The paths and hints of all that was started."""
    combinations: set[int] = field(default_factory=set)
    seconds: float = 0.0
    picks: int = 0

    def urgency(self, request: Request) -> tuple[bool, ...]:
        new_path, new_hint = not request.paths <= self.traits, not request.hints <= self.traits
        return request.is_resumed, request.has_start, new_path, new_hint

    def pick(self) -> Request:
        """Takes the next request, by the order that `CompileQueue` describes."""
        self.picks += 1
        most = max(map(self.urgency, self.waiting.values()))
        equals = [each for each in reversed(self.waiting.values()) if self.urgency(each) == most]
        if any(most) or self.picks % 2:
            request = max(equals, key=lambda each: each.demand)
        else:
            request = min(equals, key=lambda each: hash(each.paths) in self.combinations)
        self.started[request.key] = self.waiting.pop(request.key)
        self.traits |= request.paths | request.hints
        self.combinations.add(hash(request.paths))
        return request


class CompileQueue:
    """One device's requests. Targets get equal shares of the compile workers.

    A target's requests go in this order:

    1. the next kernel of a case that has had one compiled, since the case is of no use till then;
    2. a starting case, since those were chosen for what they reach;
    3. a dtype or a constant that no build has had, since it may choose other code;
    4. an argument that is 1, aligned or misaligned for the first time;
    5. in turn, the one that most cases have asked for, and the last that was asked for, a new
       combination of constants first. The last is a fair sample of what the search draws, so large
       and rare sizes get their share however popular the small ones are.
    """

    def __init__(self) -> None:
        self._targets: defaultdict[str, _Target] = defaultdict(_Target)
        self._busy: Counter[str] = Counter()
        self._steps: deque[tuple[Request, MissingBuild | None]] = deque()
        self._changed = threading.Condition()

    def offer(self, cold: ColdCase, key: str) -> None:
        """`key` names the build at which the case stopped."""
        with self._changed:
            target = self._targets[cold.target]
            if request := target.started.get(key) or target.waiting.pop(key, None):
                request.demand += 1
            else:
                paths = frozenset(path for build in cold.builds for path in build["paths"])
                hints = frozenset(hint for build in cold.builds for hint in build["hints"])
                request = Request(key, cold, [cold.case], paths, hints)
            if is_resumed := cold.case in target.given_back:
                target.given_back.remove(cold.case)
            if is_resumed or cold.is_start:  # It must come back, and first.
                request.cases = [cold.case, *(case for case in request.cases if case != cold.case)]
            elif len(request.cases) < _CASES_A_REQUEST and cold.case not in request.cases:
                request.cases.append(cold.case)
            request.is_resumed |= is_resumed
            request.has_start |= cold.is_start
            if key in target.started:
                return
            if len(target.waiting) >= _BACKLOG:
                least = min(target.waiting.values(), key=lambda r: (target.urgency(r), r.demand))
                del target.waiting[least.key]
            target.waiting[key] = request
            self._changed.notify_all()

    def take_ready(self, name: str) -> list[Case]:
        """Returns the target's cases whose kernels have been compiled since the last call."""
        with self._changed:
            ready = self._targets[name].ready
            return [ready.popleft() for _ in range(len(ready))]

    def next_step(self, patience: float) -> tuple[Request, MissingBuild | None] | None:
        """Returns a request and one of its builds, or no build if its first case has to be run.

        Call `finish` afterwards. Returns None if there is no work within `patience` seconds.
        """
        with self._changed:
            if not self._changed.wait_for(self._has_steps, patience):
                return None
            request, build = self._steps.popleft()
            self._busy[request.cold.target] += 1
            return request, build

    def finish(self, request: Request, seconds: float, is_done: bool = True) -> None:
        """Ends a step. If a build is not done, running the request's first case becomes a step."""
        with self._changed:
            target = self._targets[request.cold.target]
            self._busy[request.cold.target] -= 1
            target.seconds += seconds
            request.unfinished -= 1
            request.is_declined |= not is_done
            if request.unfinished:
                return
            if request.is_declined:
                self._add_run(request)
                return
            del target.started[request.key]
            if request.has_start:
                target.ready.extendleft(reversed(request.cases))
            else:
                target.ready += request.cases
            # Only one, or the work for a case of many kernels would multiply at each.
            target.given_back += request.cases[:1]

    def _has_steps(self) -> bool:
        """Starts the next request, if all the steps of earlier ones are taken."""
        names = [name for name, target in self._targets.items() if target.waiting]
        if names and not self._steps:
            name = min(names, key=lambda name: (self._busy[name], self._targets[name].seconds))
            request = self._targets[name].pick()
            builds = request.cold.builds
            if builds and all(build["source"] for build in builds):
                request.unfinished = len(builds)
                self._steps += ((request, build) for build in builds)
            else:
                self._add_run(request)
        return bool(self._steps)

    def _add_run(self, request: Request) -> None:
        request.unfinished, request.is_declined = 1, False
        request.cases.remove(request.cold.case)
        self._steps.append((request, None))
        self._changed.notify()
