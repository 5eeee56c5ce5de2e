"""Finds and shrinks the earlier calls after which a case fails, though it passes alone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from fuzzkern.fuzzer.shrink import Shrinker
from fuzzkern.harness.domain import Domain
from fuzzkern.model import symptoms
from fuzzkern.model.call_log import CallsBefore
from fuzzkern.model.case import Case, EarlierCall
from fuzzkern.model.executor import Effort, ExecRequest, Executor, When, verdict_of
from fuzzkern.model.gates import HISTORY
from fuzzkern.model.verdict import Violation

History = tuple[EarlierCall, ...]
CALLS_IN_A_REPLAY = 6
"""At most: the first, its instrumented form on a GPU, three repeats and the stale check."""
_WINDOWS = (1, 8, 64, 512)
"""Numbers of recent cases to try before all of them, as most state is recent."""
_MOST_TO_SIMPLIFY = 4


def candidate_histories(case: Case, before: CallsBefore | None) -> Iterator[History]:
    """Ever more of the calls that came before the case in its search worker."""
    if before is None:
        return
    yield from (before.latest(count) for count in _WINDOWS if count < before.count)
    older = (EarlierCall(case, before.forgotten),) if before.forgotten else ()
    if everything := (*older, *before.latest(before.count)):
        yield everything
    # The search may have seen the failure in a repeat, and not in the case's first call.
    yield (*everything, EarlierCall(case, CALLS_IN_A_REPLAY))


def needs_history(executor: Executor, case: Case, times: int) -> Violation | None:
    """The violation, if in fresh workers the case fails `times` times after its history, and
    passes as often without it. A kernel that fails by chance seldom does both."""
    found = None
    for _ in range(times):
        if not (found := _violation(executor, case, Effort.CONFIRM)):
            return None
    passes = (passes_alone(executor, case, Effort.CONFIRM) for _ in range(times))
    return found if all(passes) else None


def in_words(history: History) -> str:
    calls = sum(earlier.times for earlier in history)
    shown = [_call_in_words(earlier) for earlier in history[:_MOST_TO_SIMPLIFY]]
    more = ", and others" * (len(history) > len(shown))
    return f"{calls} earlier call{'s' * (calls > 1)}: {', then '.join(shown)}{more}"


class HistoryShrinker:
    """Holds the simplest case with a history that fails as the given one does."""

    def __init__(
        self, domain: Domain, executor: Executor, case: Case, violation: Violation
    ) -> None:
        self.case, self.violation = case, violation
        self._domain, self._executor = domain, executor

    def run(self) -> None:
        """Raises OutOfTime, with `case` as small as it has got."""
        self._shorten()
        alone = replace(self.case, history=())
        Shrinker(self._domain, alone, self._attempt_last, by_luck=False).run()
        self._shorten()
        for at, earlier in enumerate(self.case.history[:_MOST_TO_SIMPLIFY]):
            if earlier.case != replace(self.case, history=()):
                attempt = partial(self._attempt_earlier, at)
                Shrinker(self._domain, earlier.case, attempt, by_luck=False).run()

    def _shorten(self) -> None:
        calls = sum(earlier.times for earlier in self.case.history)
        self._attempt((EarlierCall(replace(self.case, history=()), calls),))
        self._drop_cases()
        for at in range(len(self.case.history)):
            self._fewest_times(at)

    def _drop_cases(self) -> None:
        """Removes runs of cases, from half of them down to one."""
        size = len(self.case.history) // 2
        while size:
            start = 0
            while start < len(history := self.case.history):
                if not self._attempt(history[:start] + history[start + size :]):
                    start += size
            size //= 2

    def _fewest_times(self, at: int) -> None:
        too_few, trial = 0, 1
        while too_few + 1 < (earlier := self.case.history[at]).times:
            if not self._attempt(self._with(at, replace(earlier, times=trial))):
                too_few = trial
            trial = (too_few + self.case.history[at].times) // 2

    def _attempt_last(self, case: Case, same_symptom: bool) -> bool:
        """Earlier calls on the very same case change with it, as a cache by shape would need."""
        last = replace(self.case, history=())
        history = tuple(
            replace(earlier, case=case) if earlier.case == last else earlier
            for earlier in self.case.history
        )
        return self._attempt(history, case)

    def _attempt_earlier(self, at: int, case: Case, same_symptom: bool) -> bool:
        return self._attempt(self._with(at, replace(self.case.history[at], case=case)))

    def _with(self, at: int, earlier: EarlierCall) -> History:
        return (*self.case.history[:at], earlier, *self.case.history[at + 1 :])

    def _attempt(self, history: History, last: Case | None = None) -> bool:
        case = replace(last or self.case, history=history)
        if not history or case == self.case:
            return False
        found = _violation(self._executor, case, Effort.SEARCH)
        if not found or found.site != self.violation.site:
            return False
        if last and not passes_alone(self._executor, case, Effort.SEARCH):
            return False
        self.case, self.violation = case, found
        return True


def _violation(executor: Executor, case: Case, effort: Effort) -> Violation | None:
    request = ExecRequest(case, effort=effort, repeats=When.NEVER, fresh_process=True)
    return symptoms.of_family(verdict_of(executor, request), HISTORY)


def passes_alone(executor: Executor, case: Case, effort: Effort) -> bool:
    """Whether the case passes in a fresh worker, without its history."""
    alone, repeats = replace(case, history=()), When.NEVER if case.history else When.ALWAYS
    request = ExecRequest(alone, effort=effort, repeats=repeats, fresh_process=True)
    verdict = verdict_of(executor, request)
    return verdict.outcome == "judged" and not verdict.violations


def _call_in_words(earlier: EarlierCall) -> str:
    case = earlier.case
    sizes = (f"{name}={value!r}" for name, value in (*case.dims.items(), *case.scalars.items()))
    return " ".join([*sizes, case.dtype]) + f" {earlier.times} times" * (earlier.times > 1)
