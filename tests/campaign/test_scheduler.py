from collections import Counter
from types import SimpleNamespace

import pytest

from fuzzkern.campaign.scheduler import TargetScheduler
from fuzzkern.workers.settings import Settings


def shares(progress, rates=None, **settings):
    """Simulates a run, and gives each target's share of the workers' time."""
    targets = [
        SimpleNamespace(
            name=n, has_work=True, makes_progress=p, learning_rate=(rates or {}).get(n, 0)
        )
        for n, p in progress.items()
    ]
    now, spent, settings = 0.0, Counter(), Settings(**settings)
    scheduler = TargetScheduler(targets, settings, lambda: now)
    working = [scheduler.acquire() for _ in range(settings.workers)]
    while now < settings.seconds:
        now += scheduler.turn_seconds
        spent.update(target.name for target in working)
        for at, target in enumerate(working):
            if not scheduler.may_stay(target):
                scheduler.release(target)
                working[at] = scheduler.acquire()
    return {name: spent[name] / spent.total() for name in progress}


@pytest.mark.parametrize("workers", [1, 2, 7])
def test_time_follows_progress_and_weight(workers):
    progress = {"growing": True, "stalled": False, "favoured": False}
    got = shares(progress, seconds=36_000, workers=workers, weights={"favoured": 3})
    assert got == pytest.approx({"growing": 4 / 8, "stalled": 1 / 8, "favoured": 3 / 8}, abs=0.02)


def test_the_target_that_learns_fastest_gets_the_most_time():
    progress = {"fast": True, "slow": True, "stalled": False}
    got = shares(progress, {"fast": 2.0, "slow": 0.5}, seconds=36_000, workers=2)
    assert got == pytest.approx({"fast": 8 / 14, "slow": 5 / 14, "stalled": 1 / 14}, abs=0.02)


def test_every_target_gets_a_turn_in_a_short_run():
    got = shares({name: name == "a" for name in "abcdefg"}, seconds=12, workers=2)
    assert min(got.values()) > 0
