"""The settings for one call of a kernel, and what the backends saw during it."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from types import FunctionType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from fuzzkern.model.builds import MissingBuild
from fuzzkern.model.hazards import Hazard, HazardKind
from fuzzkern.model.tuning import Choice, TunedArgument, Tuning

if TYPE_CHECKING:  # It imports numpy, which loading a harness does not need.
    from fuzzkern.model.formulas import Row, Values

_DEVICE_TROUBLE = re.compile(r"out of memory|can't allocate memory|(CUDA|HIP) error|Error \[CUDA\]")


class Unrunnable(BaseException):
    """This case cannot be run here, through no fault of the kernel.

    Not an `Exception`, so that a kernel's own `except Exception` cannot swallow it.
    """


class TooCostly(Unrunnable):
    """The case used up its allowance of work while still making progress."""


class NeedsCompile(Unrunnable):
    """A launch needs the compiler, and `Trace.may_compile` forbids it."""

    def __init__(self, kernel: str, key: str) -> None:
        super().__init__(kernel, key)
        self.kernel = kernel
        self.key = key
        """Names the specialisation. It is the same in every process."""
        self.builds: Sequence[MissingBuild] = ()
        """All that the launch needs, if its backend can say."""

    def __str__(self) -> str:
        return f"{self.kernel} has yet to be compiled for these arguments"


class AdapterFailed(Unrunnable):
    """Our interpreter or one of our hooks in Triton raised, and not at a limit that it knows of.

    Where a case is being judged, this becomes an `OwnFailure`.
    """


def is_device_trouble(error: BaseException) -> bool:
    """Whether memory ran out or the device was lost, which any code that runs next can meet."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and bool(_DEVICE_TROUBLE.search(str(error)))


class Breach(Exception):
    """Raised by a wrapper round a kernel, which has seen it break a gate."""

    def __init__(self, gate: str, kind: str, message: str) -> None:
        super().__init__(message)
        self.gate, self.kind = gate, kind


@dataclass(frozen=True)
class Region:
    """The elements of one tensor. Gaps between them, and memory around them, are off limits."""

    name: str
    address: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    buffer: tuple[int, int]
    """Start and end address of the memory that holds the tensor, guard zones included."""


@dataclass(frozen=True)
class BadAccess:
    """A load, store or atomic outside every tensor. It was suppressed."""

    access: Literal["read", "write"]
    kernel: str
    file: str
    line: int
    source: str
    tensor: str
    """The nearest tensor: a region's name, or else the kernel's parameter."""
    offset: int
    """Elements from that tensor's first element."""
    program: tuple[int, int, int]
    unit: Literal["element", "byte"] = "element"
    """Of `offset`. PTX does not say what the elements of a shared array are."""
    alignment: int = 0
    """If not 0, the access is in bounds, but its address is no multiple of this many bytes."""


@dataclass(frozen=True)
class Overrun:
    """A launch that asks for more of a resource than the hardware has."""

    resource: Literal["grid", "shared", "registers", "tmem", "threads"]
    kernel: str
    required: int
    limit: int


class Mode(Enum):
    """How a launch ran. Reports show the value."""

    PLAIN = "launch only"
    INSTRUMENTED = "probes"
    """With probes compiled in, which may change its results, so these are never judged."""
    INTERPRETED = "interpreter"


class KernelId(NamedTuple):
    backend: str
    name: str
    handle: Hashable = None
    """Whatever its backend needs to find the kernel's source."""


@dataclass(frozen=True)
class Launch:
    """What a backend saw of one launch of a kernel."""

    kernel: KernelId
    mode: Mode
    features: frozenset[str] = frozenset()
    bad_access: BadAccess | None = None
    overrun: Overrun | None = None
    note: str = ""
    """For reports: why a plain launch had no probes, or what an instrumented one lacked."""
    count: int = 1
    """0 only adds evidence: read back later from a launch already recorded, or by a profiler."""


@dataclass(frozen=True)
class Fault:
    """The launch after which the device was lost."""

    kernel: str
    location: str
    instrumented: bool


@dataclass(frozen=True)
class SourceLine:
    """The line of a kernel that a feature comes from."""

    file: str
    line: int
    """0 if the kernel was compiled without line numbers."""
    source: str

    @property
    def location(self) -> str:
        return f"{self.file}:{self.line}" if self.line else ""

    @property
    def quoted(self) -> str:
        """For a message. A prebuilt library's source may not be on this machine."""
        return self.source or self.location or "an unknown line (compile with -lineinfo)"


@dataclass(frozen=True)
class FalsePromise:
    """A `tl.assume`, a `tl.device_assert` or a hint to the compiler that did not hold."""

    builtin: str
    """Its name in `triton.language`."""
    kernel: str
    site: SourceLine
    program: tuple[int, int, int]
    may_fault: bool
    """Whether the kernel as written could fault a GPU there."""

    @property
    def kind(self) -> str:
        """The kind of RUN-01 violation that this is."""
        return "assert" if self.builtin == "device_assert" else "promise"


@dataclass(frozen=True)
class Perturbation:
    """What a run changes inside GPU kernels. None of it may change a correct kernel's answer."""

    seed: int
    """Picks the threads that sleep before each memory access. With 0, none does."""
    shared_poison: int | None
    """The byte that fills shared memory as each block starts, if any does."""
    kernel: KernelId | None = None
    lines: range = range(0)
    """With `kernel`: only these of its `Trace.delay_lines` have delays."""


class Withheld(Exception):
    """The error of a case whose plain run was skipped, because it could fault the device."""


def _ignore(*_: object) -> None:
    return None


@dataclass
class Trace:
    """One forward and backward call. The caller sets the first group; backends fill the second."""

    config: int = 0
    """Picks each autotuned kernel's config. 0 is every kernel's first."""
    tuning: Tuning = field(default_factory=Tuning)
    reverse: bool = False
    """Run interpreted programs last to first."""
    probed: bool = False
    """Launch compiled kernels with probes inside, for features and bounds checks."""
    read_later: bool = False
    """A backend may leave what its probes saw on the device, and so need not wait for it."""
    perturbation: Perturbation | None = None
    profiled: bool = False
    """Take features from the names and shapes of the GPU launches that no other backend claims."""
    blocking: bool = False
    """Wait for each compiled launch, so that a device fault has a `fault`."""
    may_compile: bool = True
    """If not, a launch that is missing from Triton's disk cache raises `NeedsCompile`."""
    poison: int = 0xFF
    """The byte that a suppressed load reads in the interpreter."""
    fresh_poison: int = 0xFF
    """The byte that unwritten shared and tensor memory holds in the Gluon model."""
    regions: list[Region] = field(default_factory=list)
    """Grows during the call, as the kernel allocates."""
    computed: WeakKeyDictionary[Any, tuple[str, int]] = field(default_factory=WeakKeyDictionary)
    """Each live storage that an operator has made with no guard zones, as `x * 2` does, with a
    name for it and its element size. Only a checked run on a GPU fills it."""
    max_steps: int = 10**9
    progress: Callable[[], None] = _ignore
    """Restarts the hang clock."""
    compiling: Callable[[bool], None] = _ignore
    """Stops the hang clock with True, restarts it with False."""

    steps: int = 0
    """Interpreted operations: a measure of cost that does not depend on the machine's load."""
    launches: int = 0
    launched: list[Launch] = field(default_factory=list)
    """All that was given to `record`, in order."""
    instrumented: bool = False
    """Some launch had probes inside, so no value of this call may be judged."""
    programs: int = 0
    """The largest grid among interpreted launches."""
    features: set[str] = field(default_factory=set)
    operands: dict[Row, Values] = field(default_factory=dict)
    """What the launcher and its kernels compared, if `probed`."""
    configs: dict[str, str] = field(default_factory=dict)
    """Autotuned kernel to the config it ran with."""
    config_count: int = 1
    """The most configs that any launched kernel had to choose from."""
    small_cards: int = 0
    """Further configs, if Gluon code asked a CPU about the GPU: one for each size of card."""
    choices: dict[Hashable, Choice] = field(default_factory=dict)
    """By autotuner and key."""
    left_by_trials: dict[TunedArgument, bool] = field(default_factory=dict)
    """Tensors that a trial run left changed, and whether each held zeros before it."""
    used_tf32: bool = False
    """A Triton kernel has multiplied float32 matrices as tf32."""
    atomic_sums: bool = False
    """Several programs added floats atomically to one address; on a GPU, they may have."""
    delay_lines: dict[KernelId, Sequence[SourceLine]] = field(default_factory=dict)
    """With a `perturbation`: for each kernel that ran, the lines at which threads can sleep."""
    poisoned_reads: list[tuple[KernelId, SourceLine]] = field(default_factory=list)
    """With a `perturbation`: the loads from shared memory that gave its poison."""
    bad_access: BadAccess | None = None
    """The first one."""
    false_promise: FalsePromise | None = None
    """The first one."""
    hazards: dict[HazardKind, Hazard] = field(default_factory=dict)
    """The first of each kind, in the order in which they happened."""
    overrun: Overrun | None = None
    fault: Fault | None = None
    kernels: set[FunctionType] = field(default_factory=set)
    """The Python functions of the kernels launched."""
    feedback: dict[str, str] = field(default_factory=dict)
    """Kernel to what watched it: "probes", "probes: <limits>", "interpreter" or
    "launch only: <reason>"."""
    compile_seconds: float = 0.0
    """Spent compiling and loading kernels."""
    unread: list[Callable[[], list[Launch]]] = field(default_factory=list)
    """Each fetches what Triton's probes have left on a device."""

    def record(self, launch: Launch) -> None:
        """Adds what a backend saw."""
        self.launched.append(launch)
        self.features |= launch.features
        self.bad_access = self.bad_access or launch.bad_access
        self.overrun = self.overrun or launch.overrun
        if not launch.count:
            return
        self.launches += launch.count
        self.instrumented |= launch.mode is Mode.INSTRUMENTED
        if isinstance(launch.kernel.handle, FunctionType):
            self.kernels.add(launch.kernel.handle)
        # If any launch of a kernel had no probes, that is the one to report.
        known = self.feedback.get(launch.kernel.name)
        is_worse = launch.mode is Mode.PLAIN and str(known).startswith(Mode.INSTRUMENTED.value)
        if is_worse or known in (None, Mode.INSTRUMENTED.value):
            note = launch.note and f": {launch.note}"
            self.feedback[launch.kernel.name] = launch.mode.value + note

    def strayed(self, waived: Container[str]) -> bool:
        """Whether there was a bad access that no waiver covers."""
        bad = self.bad_access
        return bad is not None and not ("MEM-01" in waived or f"MEM-01:{bad.access}" in waived)
