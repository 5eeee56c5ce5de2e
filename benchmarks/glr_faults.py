"""Mistakes that a writer of the GDN-2 kernels could make, each as one replacement in their source.

None reaches further past a tensor than its guard zone, so none can fault a GPU.
"""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Fault:
    name: str
    area: str
    file: str
    sound: str
    faulty: str
    target: str = "glr_bwd"

    def plant(self, root: Path) -> None:
        path = root / "fuzzkern" / "glr" / self.file
        source = path.read_text()
        if source.count(self.sound) != 1:
            raise ValueError(f"{self.name}: {self.file} must hold {self.sound!r} exactly once")
        path.write_text(source.replace(self.sound, self.faulty))


FAULTS = [
    Fault(
        "values_unmasked",
        "mask",
        "wy.py",
        "inside = live & (values < V)",
        "inside = live",
    ),
    Fault(
        "values_masked_by_k",
        "mask",
        "scores_vjp.py",
        "live & (values < V)",
        "live & (values < tl.minimum(K, V))",
    ),
    Fault(
        "end_taken_as_inclusive",
        "mask",
        "wy_vjp.py",
        "if first >= end:",
        "if first >= end - 1:",
    ),
    Fault(
        "padding_unmasked",
        "mask",
        "reverse_scan.py",
        "tl.load(k_out_ptr + key_tile, key_row < K, 0.0)",
        "tl.load(k_out_ptr + key_tile)",
    ),
    Fault(
        "decay_by_division",
        "decay",
        "scores.py",
        "k * until_end",
        "k * tl.exp(tl.sum(g.to(tl.float32), 0))[None, :] / since_start",
    ),
    Fault(
        "decay_by_difference",
        "decay",
        "scores_vjp.py",
        "decay_over(after, g)",
        "tl.exp(tl.sum(g.to(tl.float32), 0)[None, :] - span_sums(before, g, True))",
    ),
    Fault(
        "floor_drops_nan",
        "decay",
        "tiles.py",
        "tl.where(g < FLOOR, FLOOR, g)",
        "tl.where(g > FLOOR, g, FLOOR)",
    ),
    Fault(
        "partial_chunk_undecayed",
        "chunk carry",
        "reverse_scan.py",
        "tl.load(carry_ptr + state_rows, key_column < K, 0.0)",
        "tl.load(carry_ptr + state_rows, (key_column < K)"
        " & ((step > 0) | (count == 1) | (T % CHUNK == 0)), 1.0)",
    ),
    Fault(
        "carry_one_chunk_late",
        "chunk carry",
        "state_scan.py",
        "carry_ptr + state_rows,",
        "carry_ptr + state_rows - tl.where(chunk > 1, H * KEY_WIDTH, 0),",
    ),
    Fault(
        "state_in_input_dtype",
        "accumulator",
        "state_scan.py",
        "state = tl.where(in_state, state, 0.0)",
        "state = tl.where(in_state, state, 0.0).to(o_ptr.dtype.element_ty).to(tl.float32)",
        "glr_portable",
    ),
    Fault(
        "inverse_in_tf32",
        "accumulator",
        "wy.py",
        "product(corners, inverse, PRECISION)",
        "tl.dot(corners, inverse)",
    ),
    Fault(
        "last_value_block_only",
        "accumulator",
        "scores_vjp.py",
        "d_carry += tl.sum(",
        "d_carry = tl.sum(",
    ),
    Fault(
        "upstream_keeps_strides",
        "strides",
        "autograd.py",
        "padded(do), dense(d_final)",
        "padded(do), d_final.clone()",
    ),
    Fault(
        "states_head_major",
        "strides",
        "reverse_scan.py",
        "state_at = (owner * key_dim",
        "state_at = ((head * (tl.num_programs(0) // H) + owner // H) * key_dim",
    ),
    Fault(
        "chunk_crosses_boundary",
        "packing",
        "scores.py",
        "token_rows(first, end,",
        "token_rows(first, tl.where(packed > 0, T, end),",
        "glr_packed",
    ),
    Fault(
        "empty_sequence_skipped",
        "packing",
        "state_scan.py",
        "tl.store(final_ptr + state_at, state, in_state)",
        "tl.store(final_ptr + state_at, state, in_state & ((count > 0) | (T == 0)))",
        "glr_packed",
    ),
]
