import pytest

import fuzzkern as fk
from fuzzkern.triage.shape_rules import learn_rule

DOMAIN = fk.target(
    reference=lambda x: x, inputs={"x": fk.tensor("M N")}, dims={"M": (1, 512), "N": (1, 8192)}
)(lambda x: x).domain


@pytest.mark.parametrize(
    ("smallest", "fails", "words"),
    [
        ((1, 1025), lambda M, N: N > 1024, "N > 1024"),
        ((1, 65), lambda M, N: N > 64 and N % 64 != 0, "N > 64 and N % 64 != 0"),
        ((1, 1337), lambda M, N: N == 1337, "N = 1337"),
        ((1, 3), lambda M, N: N % 7 == 3, "N > 2 and N % 7 == 3"),
        ((1, 1), lambda M, N: N == 1 or N > 1024, "N = 1"),
        ((1, 1), lambda M, N: True, ""),
        ((1, 4097), lambda M, N: M * N > 4096, "None"),
        ((1, 2), lambda M, N: M != N, "None"),
        ((1, 1), lambda M, N: M % 16 != 0 or N % 16 != 0, "None"),
    ],
)
def test_a_rule_is_learned_only_where_one_fits(smallest, fails, words):
    dims = dict(zip("MN", smallest, strict=True))
    assert str(learn_rule(DOMAIN, dims, lambda sizes: fails(**sizes))) == words
