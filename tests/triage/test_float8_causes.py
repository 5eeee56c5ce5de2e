"""A float8 bug gets the gate and the cause that lead to it."""

from fuzzkern.report.text import explanation
from tests.support import write_harness

MATMUL = """
import triton, triton.language as tl

@triton.jit
def kernel(a, b, c, K):
    m, n, k = tl.arange(0, 64), tl.arange(0, 16), tl.arange(0, 128)
    acc = tl.zeros((64, 16), tl.float32)
    for start in range(0, K, 128):
        x = tl.load(a + start + k[None, :] + 0 * m[:, None], m[:, None] == 0, 0.0)
        y = tl.load(b + start + k[:, None] + 0 * n[None, :])
        acc = tl.dot(x, y, acc{option})
    tl.store(c + n, tl.sum(acc, 0) * {factor})

row = fk.tensor("1 128*T", range=(0, 4), contiguous=True)

@fk.target(reference=lambda a, b: a @ b.T.expand(-1, 16), inputs=dict(a=row, b=row),
           dims=dict(T=(1, 16)), dtypes=["float8_e4m3fn"], out_dtype="float32")
def matmul(a, b):
    c = a.new_empty(1, 16, dtype=torch.float32)
    kernel[(1,)](a, b, c, a.shape[1])
    return c
"""


def kinds(progress):
    return {(finding.gate, finding.kind) for finding in progress.findings.values()}


def test_a_long_chain_in_the_tensor_core_is_named(fuzz, tmp_path):
    harness = write_harness(tmp_path, MATMUL.format(option="", factor=1.0))
    progress = fuzz(harness, cases=5, seed=1)
    assert kinds(progress) == {("PRC-02", "float8")}
    assert 'precision="float8 accumulation"' in explanation(*progress.findings.values())


def test_verify_tries_positive_operands_at_the_largest_size(fuzz, tmp_path):
    source = MATMUL.format(option="", factor=1.0).replace("range=(0, 4), ", "")
    progress = fuzz(write_harness(tmp_path, source), cases=50, seed=1, battery=True)
    assert kinds(progress) == {("PRC-02", "float8")}


def test_a_wrong_scale_of_the_same_size_is_not_put_down_to_it(fuzz, tmp_path):
    source = MATMUL.format(option=", max_num_imprecise_acc=0", factor=0.97)
    assert kinds(fuzz(write_harness(tmp_path, source), cases=5, seed=1)) == {("CMP-01", "value")}


def test_a_wrong_scale_is_not_put_down_to_rounding_in_float8(fuzz, tmp_path):
    source = """
    @fk.target(reference=lambda x: x * 2, inputs={"x": fk.tensor("N")}, dims={"N": (32, 64)},
               dtypes=["float8_e4m3fn"])
    def double(x):
        return (x.float() * 2.25).to(x.dtype)
    """
    assert kinds(fuzz(write_harness(tmp_path, source), cases=5, seed=1)) == {("CMP-01", "value")}
