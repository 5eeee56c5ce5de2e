"""How a call is cut into chunks, and the workspaces that the stages pass to each other.

Inputs, outputs and their gradients are contiguous `[B, T, H, K or V]`, and are accessed under a
mask. In a kernel, K and V are multiples of `PITCH`; only the states keep `key_dim` and `value_dim`.
Everything between two stages is a float32 *workspace* with one entry a chunk, padded to whole
tiles. The stage that makes a workspace writes whatever padding is read.

Every sequence starts a new chunk. The chunks of all heads at one time share a *slot*, and entry
`slot * H + head` of a workspace is theirs. Packed sequence n, from token t on, takes the slots from
`t // chunk + n`. That needs no boundary on the host, and leaves at most one slot a sequence idle.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# A scan holds every key channel of the state in registers.
MAX_CHANNELS = 128

# Channels a tile. At 64 the gradient of the scores has more live tiles than a thread has registers.
BLOCK = 32

# Triton loads whole vectors where it knows a size to be a multiple of this, and compiles anew for a
# size that is not. So other numbers of channels are padded with zeros.
PITCH = 16

# exp of this is 0 even in float64, so raising g to it changes nothing, and it keeps -inf out of the
# dots that sum g, where it would meet a 0.
LOG_DECAY_FLOOR = -1e4

CHUNKS = (16, 64)


def chunk_size(length: int) -> int:
    """64 rows are what tcgen05 needs. Short inputs get 16, so that they too cross chunks."""
    short, long = CHUNKS
    return short if length <= 3 * short else long


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


@dataclass(frozen=True)
class Plan:
    """The sizes of one call, and the compile-time choices that follow from them."""

    batch: int
    length: int
    heads: int
    key_dim: int
    value_dim: int
    chunk: int
    dtype: torch.dtype
    device: torch.device
    bounds: Tensor
    """The checked int64 boundaries of packed sequences. Empty if each row of the batch is one."""

    @classmethod
    def of(cls, k: Tensor, v: Tensor, bounds: Tensor | None = None) -> "Plan":
        batch, length, heads, key_dim = k.shape
        if bounds is None:
            bounds = v.new_empty(0, dtype=torch.int64)
        dims = (batch, length, heads, key_dim, v.shape[-1])
        return cls(*dims, chunk_size(length), v.dtype, v.device, bounds)

    @property
    def sequences(self) -> int:
        return self.bounds.numel() - 1 if self.bounds.numel() else self.batch

    @property
    def key_shape(self) -> tuple[int, ...]:
        return self.batch, self.length, self.heads, self.key_dim

    @property
    def value_shape(self) -> tuple[int, ...]:
        return self.batch, self.length, self.heads, self.value_dim

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.sequences, self.heads, self.key_dim, self.value_dim

    @property
    def levels(self) -> int:
        """How often a chunk halves before single tokens remain."""
        return self.chunk.bit_length() - 1

    @property
    def chunks(self) -> int:
        """The number of chunks in all, idle ones included."""
        if self.bounds.numel():
            return self.heads * (self.length // self.chunk + self.sequences)
        return self.batch * self.heads * -(-self.length // self.chunk)

    @property
    def key_pitch(self) -> int:
        return _round_up(self.key_dim, PITCH)

    @property
    def value_pitch(self) -> int:
        return _round_up(self.value_dim, PITCH)

    @property
    def key_width(self) -> int:
        """Also the height of a scan's state tile. Each choice is another scan to compile."""
        return _round_up(self.key_dim, 64)

    @property
    def value_width(self) -> int:
        return _round_up(self.value_dim, BLOCK)

    @property
    def tokens(self) -> tuple[Tensor, int, int, int]:
        """A kernel's `bounds_ptr, packed, T, H`. `packed` counts the packed sequences."""
        return self.bounds, max(self.bounds.numel() - 1, 0), self.length, self.heads

    @property
    def sizes(self) -> tuple[Tensor | int, ...]:
        """`tokens`, then a kernel's `K, V, key_width, value_width`."""
        return (*self.tokens, self.key_pitch, self.value_pitch, self.key_width, self.value_width)

    @property
    def scan_sizes(self) -> tuple[Tensor | int, ...]:
        """`tokens`, then a scan's `K, V, value_width, key_dim, value_dim, KEY_WIDTH`."""
        padded = (self.key_pitch, self.value_pitch, self.value_width)
        return (*self.tokens, *padded, self.key_dim, self.value_dim, self.key_width)

    @property
    def scan_grid(self) -> tuple[int, int]:
        """Value channels never mix in a scan, so each block of them is a program."""
        return self.sequences * self.heads, self.value_width // BLOCK

    @property
    def constants(self) -> dict[str, Any]:
        """The compile-time arguments and options that every kernel takes."""
        return {
            "CHUNK": self.chunk,
            "BLOCK": BLOCK,
            # tf32x3 is nearly as accurate as ieee, and is a tensor-core instruction where ieee is
            # thousands of unrolled multiply-adds.
            "PRECISION": "tf32x3" if self.dtype == torch.float32 else "tf32",
            "num_warps": 4,
            # Prefetching would multiply the shared memory that the float32 tiles take.
            "num_stages": 1,
        }

    def workspace(self, *shape: int) -> Tensor:
        """An uninitialised float32 tensor of this shape for each chunk."""
        return torch.empty(self.chunks, *shape, dtype=torch.float32, device=self.device)
