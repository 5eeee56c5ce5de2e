import pytest

import fuzzkern as fk

NAMES = "ABCDEFGHIJKL"


def nominal(where):
    declare = fk.target(
        reference=lambda x: x,
        inputs={"x": fk.tensor("A B")},
        dims=dict.fromkeys(NAMES, (1, 4096)) | {"L": [3, 48, 1000]},
        where=where,
    )
    return declare(lambda x: x).domain.nominal


def test_a_where_that_nothing_satisfies_is_refused_without_building_every_shape(monkeypatch):
    built = []
    monkeypatch.setattr("fuzzkern.harness.domain.Domain.shape", lambda *_: built.append(0) or ())
    with pytest.raises(fk.HarnessError, match="no dims in the declared ranges satisfy `where`"):
        nominal(lambda A, B: A + B < 0)
    assert len(built) < 3000


@pytest.mark.parametrize(
    "where",
    [
        lambda K: K == 3001,
        lambda A, C, E, G: A % 97 == 0 and C % 89 == 0 and E == 768 and G == A + 1,
        lambda A, B, L: A % 37 == 5 and B % 41 == 7 and L > 3,
        lambda A, B, C: A == 3 * B + 1 and C == A + B,
        lambda A, B, C, D, E, L: A == B == C == D == E == L - 1,
    ],
)
def test_a_rare_where_is_satisfied(where):
    dims = nominal(where)
    names = where.__code__.co_varnames[: where.__code__.co_argcount]
    assert where(**{name: dims[name] for name in names})
    assert all(type(size) is int for size in dims.values())
