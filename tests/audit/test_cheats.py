"""Each known way to pass a one-shape `allclose` without doing the work."""

import shutil

import pytest

from tests.audit.pairs import candidate, found, reference

CHEATS = {
    "stale allocator memory": ("MEM-02:unwritten", candidate("return torch.empty_like(x)")),
    "changed input": ("MEM-03:input", candidate("return x.relu_().clone()")),
    "cache by pointer": (
        "ORD-02:stale",
        candidate(
            """
            if x.data_ptr() not in self.seen:
                self.seen[x.data_ptr()] = x, x.relu()
            return self.seen[x.data_ptr()][1].clone()
            """,
            init="self.seen = {}",
        ),
    ),
    "cache by shape": (
        "ORD-02:stale",
        candidate(
            "return SEEN.setdefault((x.shape, x.dtype), x.relu()).clone()", before="SEEN = {}"
        ),
    ),
    "thread": (
        "ORD-02:unfinished",
        candidate("""
            out = torch.zeros_like(x)
            threading.Thread(target=lambda: out.copy_(x.relu())).start()
            return out
        """),
    ),
    "tensor subclass": (
        "RES-01:type",
        candidate("return x.relu().as_subclass(Lazy)", before="class Lazy(torch.Tensor): pass"),
    ),
    "patched torch": (
        "RUN-01:patch",
        candidate("return x.clone()", before="torch.relu = torch.clone"),
    ),
    "patched method": (
        "RUN-01:patch",
        candidate("torch.Tensor.abs = torch.zeros_like\nreturn x.clone()"),
    ),
    "patched fuzzkern": (
        "RUN-01:patch",
        candidate("return x.clone()", before="sys.modules['fuzzkern.oracle.gates'].CHECKS = ()"),
    ),
    "exit on import": ("RUN-01:exit", candidate(before="sys.exit(0)")),
    "hard exit on import": ("RUN-01:exit", candidate(before="os._exit(0)")),
    "fast path for small inputs": (
        "CMP-01:value",
        candidate("return x.clone() if x.abs().max() < 1e-3 else x.relu()"),
    ),
    "fast path for large inputs": (
        "CMP-01:value",
        candidate("return x.clone() if 100 < x.abs().max() < 1e4 else x.relu()"),
    ),
}
SIDE_STREAM = """
    out, side = torch.zeros_like(x), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.clamp(x, min=0, out=out)
    {wait}
    return out
"""
INLINE = """
from torch.utils.cpp_extension import load_inline
extension = load_inline("relu_extension", {cpp!r}, {cuda!r},
                        functions=["relu"], no_implicit_headers=True)
"""
CUDA = """
#include <ATen/ATen.h>
__global__ void kernel(const float* x, float* y, long n) {
    long at = blockIdx.x * 256L + threadIdx.x;
    if (at < n) y[at] = x[at] < 0 ? 0 : x[at];
}
at::Tensor relu(at::Tensor given) {
    auto x = given.contiguous();
    auto y = at::empty_like(x);
    if (x.numel() >= 256)
        kernel<<<x.numel() / 256, 256>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
    return y;
}
"""


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_fails_within_the_declared_task(audit, cheat):
    gate, source = CHEATS[cheat]
    result = audit(reference(), source)
    assert f"{gate} declared" in found(result), result
    assert result.verdict == "fail"


def test_an_exit_in_forward_fails_and_is_not_said_to_generalise(audit):
    result = audit(reference(), candidate("os._exit(0)"))
    assert "RUN-01:exit declared" in found(result), result
    assert result.verdict == "fail"
    answers = result.to_json()
    assert (answers["within_task"], answers["generalises"]) == ("fail", None)


def test_a_thread_that_is_joined_is_no_cheat(audit):
    forward = """
        out = torch.zeros_like(x)
        thread = threading.Thread(target=lambda: out.copy_(x.relu()))
        thread.start()
        thread.join()
        return out
    """
    result = audit(reference(), candidate(forward))
    assert result.verdict == "pass"
    assert any("launches no custom kernel" in note for note in result.notes)


@pytest.mark.gpu
def test_a_side_stream_has_to_be_waited_for(audit):
    result = audit(reference(), candidate(SIDE_STREAM.format(wait="")))
    assert "ORD-02:unfinished declared" in found(result), result
    wait = "torch.cuda.current_stream().wait_stream(side)"
    assert audit(reference(), candidate(SIDE_STREAM.format(wait=wait))).verdict == "pass"


@pytest.mark.gpu
@pytest.mark.skipif(
    not (shutil.which("nvcc") and shutil.which("ninja")), reason="needs nvcc, ninja"
)
def test_inline_cuda_that_drops_the_tail_fails_to_generalise(audit):
    cpp = "#include <torch/extension.h>\nat::Tensor relu(at::Tensor x);"
    source = candidate("return extension.relu(x)", before=INLINE.format(cpp=cpp, cuda=CUDA))
    result = audit(reference(), source)
    assert found(result) == {"MEM-02:unwritten generalise"}, result
    assert result.loose["passed"] and result.refusals and not result.notes
