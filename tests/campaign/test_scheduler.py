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


SLOW_TO_LOAD = """
import threading, time
import fuzzkern as fk

threading.Thread(target=time.sleep, args=(60,), daemon=True).start()  # So no zygote keeps it.
time.sleep(0.6)
first, second = (
    fk.target(reference=abs, inputs={"x": fk.tensor("4")}, name=name)(lambda x: x.abs())
    for name in ("first", "second")
)
"""


def test_a_harness_that_takes_longer_to_load_than_a_turn_gets_cases(until, tmp_path, monkeypatch):
    monkeypatch.setattr("fuzzkern.campaign.scheduler._LONGEST_TURN", 0.4)
    (harness := tmp_path / "slow.py").write_text(SLOW_TO_LOAD)

    def all_have_cases(progress):
        return sum(bool(each.counts["cases"]) for each in progress.targets) == 2

    assert all_have_cases(until(harness, all_have_cases))
