"""Who is blamed for a device fault."""

import pytest

from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.workers.faults import pinned


def fault(message):
    return Verdict("judged", (Violation("RUN-01", "device", "", message),), device_lost=True)


FIRST, NAMED, SOUND = fault("somewhere"), fault("in a kernel"), Verdict("judged")
TWIN = Verdict("invalid", note="with probes inside", device_lost=True)


@pytest.mark.parametrize(
    ("first", "reruns", "expected"),
    [
        (SOUND, [], SOUND),
        (FIRST, [NAMED], NAMED),
        (FIRST, [TWIN, NAMED], NAMED),
        (FIRST, [TWIN, TWIN, SOUND], SOUND),
        (FIRST, [SOUND], FIRST),
        (FIRST, [TWIN] * 4, TWIN),
    ],
    ids=["no fault", "kernel", "both", "twins alone", "a race", "no end of twins"],
)
def test_only_the_kernel_as_written_is_blamed(first, reruns, expected):
    left = list(reruns)
    assert pinned(first, lambda: left.pop(0)) is expected
    assert not left
