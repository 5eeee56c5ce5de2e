import pytest
import torch

import fuzzkern as fk
from fuzzkern.harness.domain import Domain
from fuzzkern.harness.loading import load
from fuzzkern.harness.sources import Source, resolve
from tests.support import write_harness, write_row_sum


def declare(**changes):
    options = {"reference": lambda x: x, "inputs": {"x": fk.tensor("M N")}}
    options |= {"dims": {"M": (1, 8), "N": (1, 64)}, **changes}
    return fk.target(**options)(lambda x: x + 1)


def test_the_decorated_function_stays_callable():
    assert declare(name="plus_one")(x=torch.ones(1)) == 2


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"inputs": {"x": fk.tensor("M K")}}, "unknown dim 'K'"),
        ({"inputs": {"x": "M N"}}, "use fk.tensor"),
        ({"dims": {"M": (8, 1), "N": (1, 2)}}, "low <= high"),
        ({"dims": {"M": (1, 2, 4), "N": (1, 2)}}, "list of values"),
        ({"where": lambda M: M > 100}, "satisfy `where`"),
        ({"where": lambda Q: True}, "unknown dim 'Q'"),
        ({"grad": ["y"]}, "unknown input 'y'"),
        ({"dtypes": ["float33"]}, "unknown dtype"),
        ({"reference": lambda y: y}, "cannot take the inputs"),
        ({"waive": {"EXC-1": "why"}}, "did you mean 'EXC-01'"),
        ({"waive": {"EXC-01:spread": " "}}, "written reason"),
        ({"precision": "tf33"}, "did you mean 'tf32'"),
        ({"nominal": {"M": 100}}, "outside"),
        ({"rejects": ["ValueError"]}, "exception types"),
    ],
)
def test_a_mistake_is_named(changes, cause):
    with pytest.raises(fk.HarnessError, match=cause):
        declare(**changes)


@pytest.mark.parametrize("shape", ["__import__('os')", "N**2", "N/2", "1.5"])
def test_a_shape_is_only_integer_arithmetic(shape):
    with pytest.raises(fk.HarnessError, match="not dims and integers"):
        fk.tensor(shape)


def test_shapes_do_arithmetic():
    domain = declare(inputs={"x": fk.tensor("M 2 * N+1 3")}).domain
    assert domain.shape("x", {"M": 4, "N": 5}) == (4, 11, 3)


def test_the_nominal_case_satisfies_a_tight_where():
    domain = declare(dims={"M": (0, 99), "N": (0, 9999)}, where=lambda M, N: N == 37 * M > 0).domain
    assert domain.nominal["N"] == 37 * domain.nominal["M"] > 0


def test_a_domain_crosses_processes():
    inputs = {"x": fk.indices("M", below="N", also=[-100]), "cu": fk.offsets("N")}
    inputs |= {"a": fk.number(0, 3), "w": fk.tensor("N", range=(0, 1), optional=True)}
    domain = fk.target(reference=lambda **_: 0, inputs=inputs, dims={"M": [1, 4], "N": (1, 9)})(
        lambda **_: 0
    ).domain
    assert Domain.from_json(domain.to_json()) == domain


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\nimport no_such_module", r"harness.py:4: ModuleNotFoundError"),
        ("def f(:", r"harness.py:3: SyntaxError"),
        ("raise SystemExit(0)", r"harness.py:3: SystemExit"),
        (
            "@fk.target(reference=abs, inputs={'x': fk.tensor('Q')})\ndef f(x): ...",
            r"harness.py:3: input 'x' uses unknown dim 'Q'",
        ),
    ],
)
def test_a_broken_file_gives_file_line_and_cause(tmp_path, text, cause):
    with pytest.raises(fk.HarnessError, match=cause):
        load(Source(str(write_harness(tmp_path, text))))


def test_a_folder_resolves_to_its_harnesses_only(tmp_path):
    path = write_row_sum(tmp_path)
    (tmp_path / "train.py").write_text("raise SystemExit('not a harness')")
    assert resolve(str(tmp_path)) == [Source(str(path))]
    assert resolve(f"{path}:row_sum") == [Source(str(path), "row_sum")]


def test_a_mistyped_target_gets_a_suggestion():
    with pytest.raises(fk.UsageError, match="did you mean 'glr_bwd'"):
        resolve("glr_bdw")
