"""The NPU as a program sees it."""

import difflib
import inspect
import operator
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

from tensorcheck.devices.base import Origin
from tensorcheck.devices.cpu.device import Cpu, fill
from tensorcheck.devices.cpu.threads import share
from tensorcheck.devices.cpu.workspace import JOB_VALUES
from tensorcheck.devices.npu import MODES
from tensorcheck.devices.npu.memory import allocate
from tensorcheck.devices.npu.primitives import DTYPES, FLOATS, PRIMITIVES, NpuSettings, Shape, Work
from tensorcheck.devices.npu.stream import NpuStream, Trace, describe
from tensorcheck.devices.runtime.buffers import view
from tensorcheck.devices.runtime.threads import thread_count
from tensorcheck.dtypes import F32, DType
from tensorcheck.formulas.finiteness import checked_scale
from tensorcheck.storage.arrays import Array, Memory

if TYPE_CHECKING:
    from numpy import ndarray
else:
    ndarray = Any  # so that `typing.get_type_hints` works without NumPy's import

LANES = 8  # of a status tensor


class NPUTensor:
    """Values in the memory of one NPU. Only its `to_host` can read them."""

    __slots__ = "_memory", "_npu"

    def __init__(self, npu: "VirtualNPU", memory: Array) -> None:
        self._npu, self._memory = npu, memory

    @property
    def shape(self) -> Shape:
        return self._memory.shape

    @property
    def dtype(self) -> str:
        return self._memory.dtype.name

    def __repr__(self) -> str:
        return f"<NPUTensor {describe(self._memory)}>"

    def __bool__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("the tensor lies on an NPU; read it with to_host")

    __array__ = __bool__


class VirtualNPU:
    """A model of an Ascend-style accelerator, whose arithmetic sets a sticky status register when it overflows.

    In `saturate` mode, a result of Inf becomes the largest value and NaN becomes 0, so only the register knows.
    """

    def __init__(self, mode: str = "inf-nan", *, threads: int | None = None, trace_limit: int = 10_000) -> None:
        if mode not in MODES:
            raise ValueError(f"unknown mode {mode!r}; choose from {', '.join(MODES)}")
        if operator.index(trace_limit) < 1:
            raise ValueError(f"trace_limit must be at least 1, not {trace_limit}")
        self._stream = stream = NpuStream(NpuSettings(mode == "saturate", thread_count(threads)), trace_limit)
        self._label = ""
        self._primitives: dict[str, Callable[..., Work]] = PRIMITIVES | {
            "NPUAllocFloatStatus": lambda: Work(allocate(F32, (LANES,)), _nothing),
            "NPUClearFloatStatus": lambda status, /: _status_work(stream, status, clears=True),
            "NPUGetFloatStatus": lambda status, /: _status_work(stream, status, clears=False),
        }

    @property
    def mode(self) -> str:
        return MODES[self._stream.settings.saturates]

    @property
    def trace(self) -> Trace:
        """Looking at it finishes the queued work, as a debugger would, and counts as no wait."""
        return self._stream.trace()

    @contextmanager
    def label(self, text: str) -> Iterator[None]:
        """Names, in the trace, what is queued inside the `with` block."""
        before, self._label = self._label, str(text)
        try:
            yield
        finally:
            self._label = before

    def to_device(self, x: Any) -> NPUTensor:
        """A copy of an F16, BF16, F32 or bool array. No copy sets the register, whatever it holds."""
        from tensorcheck.interop.arrays import as_array

        return copy_in(self, as_array(x))

    def to_host(self, tensor: NPUTensor) -> ndarray:
        """Waits for the stream, and gives a copy."""
        import numpy as np

        name = self._own(tensor).dtype.numpy_name
        try:
            dtype = np.dtype(name)
        except TypeError:
            raise TypeError("NumPy has no BF16 until ml_dtypes is imported; import it, or Cast to F32") from None
        return np.frombuffer(wait_for(tensor).owner, dtype).reshape(tensor.shape).copy()

    def run(self, operation: str, /, *inputs: NPUTensor, **attributes: Any) -> NPUTensor:
        """Queues a primitive, and gives the tensor that will hold its result. After an error, nothing was queued."""
        if operation not in self._primitives:
            names = {name.lower(): name for name in self._primitives}
            near = difflib.get_close_matches(str(operation).lower(), names, 1)
            hint = f"did you mean {names[near[0]]}?" if near else f"choose from {', '.join(self._primitives)}"
            raise ValueError(f"unknown primitive {operation!r}; {hint}")
        primitive = self._primitives[operation]
        try:
            arrays = tuple(map(self._own, inputs))
            work = primitive(*arrays, **attributes)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{operation}: {_misuse(primitive, inputs, attributes) or error}") from None
        except OverflowError:
            raise ValueError(f"{operation}: a number or a shape is too large") from None
        self._stream.put(operation, arrays, work, self._label)
        return NPUTensor(self, work.out)

    def check_finite_and_unscale(
        self, xs: Iterable[NPUTensor], scale: float, status: NPUTensor
    ) -> tuple[list[NPUTensor], NPUTensor]:
        """Each tensor times 1 / scale, and whether the register was set. It clears the register, and never waits.

        The register is read before any of `xs` is, so a NaN that no arithmetic has touched goes unseen.
        """
        xs, scale = list(xs), checked_scale(float(scale))
        _check_status(self._own(status))
        if any(self._own(x).dtype not in FLOATS for x in xs):
            raise TypeError("xs must be F16, BF16 or F32, not BOOL")
        if not 0 < array("f", [scale])[0] < float("inf"):
            raise ValueError(f"scale must be within the range of F32, not {scale}")
        one = constant(self, 1)
        inverse = self.run("Div", one, constant(self, scale))
        self.run("NPUGetFloatStatus", status)
        found_inf = self.run("GreaterEqual", self.run("ReduceSumD", status), one)
        outs = [converted(self.run("Mul", converted(x, "F32"), inverse), x.dtype) for x in xs]
        self.run("NPUClearFloatStatus", status)
        return outs, found_inf

    def _own(self, tensor: object) -> Array:
        if not isinstance(tensor, NPUTensor):
            raise TypeError(f"expected a device tensor, not {type(tensor).__name__}; copy an array with to_device")
        if tensor._npu is not self:
            raise ValueError("the tensor lies on another NPU; copy it with to_host and to_device")
        return tensor._memory


def load(npu: VirtualNPU, source: Origin, offset: int, dtype: DType, shape: Shape) -> NPUTensor:
    """A copy of a source's bytes, made at once."""
    if dtype not in DTYPES:
        raise TypeError(f"the NPU has no {dtype.name}; it takes F16, BF16, F32 and BOOL")
    memory = allocate(dtype, shape)

    def copy(first: int, stop: int) -> None:
        fill(memory.address + dtype.size(first), source, offset + dtype.size(first), dtype.size(stop - first))

    share(copy, memory.count, JOB_VALUES, npu._stream.settings.threads)
    npu._stream.put("to_device", (), Work(memory, _nothing), npu._label)
    return NPUTensor(npu, memory)


def copy_in(npu: VirtualNPU, x: Array, shape: Shape | None = None) -> NPUTensor:
    x = Cpu().adopt(x)
    source, offset = (Memory(None, x), x.address) if x.is_dense else (x, 0)
    return load(npu, source, offset, x.dtype, x.shape if shape is None else shape)


def constant(npu: VirtualNPU, value: float) -> NPUTensor:
    number = array("f", [value])
    return load(npu, Memory(None, number), number.buffer_info()[0], F32, ())


def converted(x: NPUTensor, dtype: str) -> NPUTensor:
    return x if x.dtype == dtype else x._npu.run("Cast", x, dtype=dtype)


def wait_for(tensor: NPUTensor) -> Array:
    """The tensor's own memory, which the caller must only read."""
    npu, memory = tensor._npu, tensor._memory
    npu._stream.put("to_host", (), Work(memory, _nothing), npu._label, is_wait=True)
    return memory


def _nothing(_: NpuSettings) -> bool:
    return False


def _check_status(status: Array) -> None:
    if (status.dtype, status.shape) != (F32, (LANES,)):
        raise ValueError(f"a status is F32 [{LANES}], from NPUAllocFloatStatus, not {describe(status)}")


def _status_work(stream: NpuStream, status: Array, clears: bool) -> Work:
    def do(_: NpuSettings) -> bool:
        stream.register &= not clears
        view(status.address, F32.size(LANES))[:] = bytes(array("f", [stream.register] * LANES))
        return False

    _check_status(status)
    return Work(status, do)


def _misuse(primitive: Callable[..., Work], inputs: tuple[object, ...], attributes: dict[str, Any]) -> str | None:
    signature = inspect.signature(primitive)
    try:
        signature.bind(*inputs, **attributes)
    except TypeError as error:
        names = (name + "=" * (p.kind is p.KEYWORD_ONLY) for name, p in signature.parameters.items())
        return f"{error}; it takes ({', '.join(names)})"
    return None
