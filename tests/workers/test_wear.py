from itertools import accumulate

from fuzzkern.workers.wear import Reading, Wear

MB = 2**20


def worn_by(others, code=0, handles=0):
    """Each of `others` is one interval's growth in MB, to which `code` is added."""
    wear = Wear(600 * MB, 2048 * MB)
    for at, grown in enumerate(accumulate(others), start=1):
        wear.add(Reading((600 + grown + at * code) * MB, at * code * MB, 10 + at * handles))
        if wear.reason:
            break
    return wear


def test_libraries_that_load_late_and_new_kernels_are_no_leak():
    wear = worn_by([0, 900, 300, 10, 200, *[5] * 7], code=50)
    assert not wear.reason and wear.baseline == (600 + 1445 + 600) * MB


def test_steady_growth_is_a_leak_and_is_put_in_figures():
    wear = worn_by([900, *[100] * 50], code=10)
    assert wear.is_leak
    assert "grew by 2,340 MB: 140 MB while loading code" in wear.reason
    assert "1,100 MB steadily" in wear.reason


def test_memory_is_bounded_whatever_it_is_for():
    wear = worn_by([0] * 1000, code=100)
    assert "grew by 3,100 MB" in wear.reason and not wear.is_leak
    assert worn_by([1500] * 3).is_leak


def test_handles_that_keep_growing_are_a_leak():
    wear = worn_by([0] * 10, handles=100)
    assert (wear.is_leak, wear.reason) == (True, "open files and threads grew by 300")
