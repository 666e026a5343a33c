"""The standard library's unpickler, with a stand-in for all that a pickle names.

It is the one written in Python. The one in C lets a few bytes claim gigabytes of memory or overflow the stack, and it
copies every array into memory.
"""

import io
import pickle
import struct
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tensorcheck.formats import limits
from tensorcheck.formats.base import damage
from tensorcheck.formats.limits import Budget
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.pickles.standins import PERSISTENT, Payload, StandIn, call, key_for
from tensorcheck.records import Breach, Flaw

MAX_HELD = 4096  # bytes of a string that is read into memory
MAX_LINE = 1 << 16  # in the protocols that are text
MAX_NAME, MAX_NAMES = 300, 2000
STEPS_PER_CHECK = 500
STEPS_TO_START = 50  # take as long as it takes to start on a pickle
EVAL, FROM_BYTES = "builtins.eval", "torch.storage._load_from_bytes"
LONG_STRINGS = {  # the width of the length, and whether it is text
    pickle.BINUNICODE: (4, True),
    pickle.BINUNICODE8: (8, True),
    pickle.BINBYTES: (4, False),
    pickle.BINBYTES8: (8, False),
    pickle.BYTEARRAY8: (8, False),
    pickle.BINSTRING: (4, False),
}
# What the standard unpickler lets through when it is given nonsense.
ERRORS = (
    pickle.UnpicklingError,
    EOFError,
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    OverflowError,
    struct.error,
)


@dataclass
class Pickle:
    root: Any = None
    end: int = 0  # the offset after it
    names: dict[str, int] = field(default_factory=dict)  # what it names, each with the length of its module's name
    persistent: list[StandIn] = field(default_factory=list)
    nested: list[StandIn] = field(default_factory=list)  # storages, each of which is a PyTorch file in a string
    error: str | None = None  # why it could not be read to its end
    is_cut: bool = False
    protocol: int = 0

    def flaw(self, size: int) -> Flaw:
        """Says why it could not be read, in a file of that size."""
        if self.is_cut:
            return Flaw(Breach.TRUNCATED, f"The file ends after {size:,} bytes, inside its pickle")
        return damage(f"Its pickle is damaged near byte {self.end:,} ({self.error})")


def unpickle(part: FilePart, offset: int, budget: Budget) -> Pickle:
    """Reads the pickle that starts at `offset`. Raises ReadError past a limit."""
    budget.spend(STEPS_TO_START, 0)
    unpickler = _Unpickler(part, offset)
    found = unpickler.found
    try:
        found.root = unpickler.run(budget)
    except ERRORS as error:
        found.is_cut = unpickler.stream.tell() >= part.size
        found.error = f"{type(error).__name__}: {str(error)[:200]}"
    found.end, found.protocol = unpickler.stream.tell(), unpickler.proto
    if EVAL in found.names and unpickler.other_evals == 0:
        del found.names[EVAL]
    return found


class _Unpickler(pickle._Unpickler):
    """Each method that begins with `load_` takes the place of the standard one for its opcode."""

    def __init__(self, part: FilePart, offset: int) -> None:
        self.part, self.stream, self.found = part, part.stream(), Pickle()
        super().__init__(self.stream, encoding="latin-1")
        self.stream.seek(offset)
        self.read = self.stream.read
        self.stack: list[Any] = []
        self.metastack: list[list[Any]] = []
        self.append, self.proto = self.stack.append, 0
        self.opcodes = dict(OPCODES)
        self.counted = offset  # bytes that the budget has been told of, or that are payloads
        self.other_evals = 0  # uses of `eval` but for Paddle's

    def run(self, budget: Budget) -> Any:
        read, opcodes, steps = self.read, self.opcodes, 0
        try:
            while True:
                for steps in range(1, STEPS_PER_CHECK + 1):  # noqa: B007
                    opcodes[read(1)](self)
                self._spend(budget, steps)
        except pickle._Stop as stop:  # type: ignore[attr-defined]
            self._spend(budget, steps)
            return stop.value

    def _spend(self, budget: Budget, steps: int) -> None:
        budget.spend(steps, self.stream.tell() - self.counted)
        self.counted = self.stream.tell()

    def readline(self) -> bytes:
        if len(line := self.stream.readline(MAX_LINE)) == MAX_LINE:
            raise limits.beyond(MAX_LINE, "bytes in a line of a pickle")
        return line

    def find_class(self, module: str, name: str) -> StandIn:
        module, name = NAME_MAPPING.get((module, name)) or (IMPORT_MAPPING.get(module, module), name)
        return self._named(f"{module}.{name}", len(module))

    def _named(self, name: str, module_length: int) -> StandIn:
        if len(name) > MAX_NAME:
            raise limits.beyond(MAX_NAME, "characters in the name of a class")
        if len(self.found.names) > MAX_NAMES:
            raise limits.beyond(MAX_NAMES, "classes and functions in a pickle")
        if name == EVAL and name not in self.found.names:
            for opcode in pickle.GET, pickle.BINGET, pickle.LONG_BINGET, pickle.DUP:
                self.opcodes[opcode] = partial(_Unpickler._counting_evals, load=OPCODES[opcode])
        self.other_evals += name == EVAL
        self.found.names[name] = min(module_length, self.found.names.get(name, module_length))
        return StandIn(name)

    def _counting_evals(self, load: Callable[["_Unpickler"], None]) -> None:
        load(self)
        self.other_evals += isinstance(self.stack[-1], StandIn) and self.stack[-1].maker == EVAL

    def _call(self, function: Any, arguments: Any) -> Any:
        if not isinstance(function, StandIn):
            raise TypeError("it calls something that is not a class or a function")
        if type(arguments) is not tuple:
            arguments = (arguments,)
        if function.maker.startswith("builtins."):
            match function.maker, arguments:
                case "builtins.getattr", (StandIn(maker=owner), str() as attribute, *_):
                    return self._named(f"{owner}.{attribute}", self.found.names.get(owner, len(owner)))
                case "builtins.eval", ("data", {"data": value}):  # as Paddle saves a tensor
                    self.other_evals -= 1
                    return value
        made = call(function.maker, arguments)
        if function.maker == FROM_BYTES:
            self.found.nested.append(made)
        return made

    def persistent_load(self, pid: Any) -> Any:
        match pid:
            case ("module", StandIn() as kind, *_):  # with its source code, in PyTorch's older format
                return kind
        self.found.persistent.append(StandIn(PERSISTENT, pid if type(pid) is tuple else (pid,)))
        return self.found.persistent[-1]

    def get_extension(self, code: int) -> None:
        self.append(StandIn(f"the extension {code}"))

    def _instantiate(self, function: Any, arguments: list[Any]) -> None:
        self.append(self._call(function, tuple(arguments)))

    def load_reduce(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], arguments)

    load_newobj = load_reduce

    def load_newobj_ex(self) -> None:
        keywords, arguments = self.stack.pop(), self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], (arguments, keywords))

    def load_build(self) -> None:
        state = self.stack.pop()
        self.stack[-1].state = state

    def load_setitem(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        self.stack[-1][key_for(key)] = value

    def load_setitems(self) -> None:
        self._set(self._marked())

    def load_dict(self) -> None:
        items = self._marked()
        self.append({})
        self._set(items)

    def _set(self, items: list[Any]) -> None:
        target = self.stack[-1]
        for key, value in zip(items[::2], items[1::2], strict=True):
            target[key_for(key)] = value

    def load_empty_set(self) -> None:
        self.append([])  # a set would hash its members

    def load_additems(self) -> None:
        items = self._marked()
        self.stack[-1].extend(items)

    def load_frozenset(self) -> None:
        items = self._marked()
        self.append(items)

    def _marked(self) -> list[Any]:
        return self.pop_mark()  # type: ignore[attr-defined,no-any-return]

    def load_put(self) -> None:
        self.memo[int(self.readline()) % (1 << 32)] = self.stack[-1]  # type: ignore[attr-defined]

    def load_frame(self) -> None:
        self.read(8)  # a hint for buffering

    def load_readonly_buffer(self) -> None:
        pass

    def load_long4(self) -> None:
        self._string(4, False)  # no number so long is a size

    def _string(self, width: int, is_text: bool) -> None:
        size = int.from_bytes(self.read(width), "little")
        if size <= MAX_HELD:
            data = self.read(size)
            self.append(data.decode(errors="surrogatepass") if is_text else data)
            return
        payload = self.part.part(self.stream.tell(), size)
        self.stream.seek(payload.size, io.SEEK_CUR)
        self.counted += payload.size
        self.append(Payload(payload, "text" if is_text else "bytes"))


OPCODES: dict[bytes, Callable[..., None]] = {
    bytes([code]): getattr(_Unpickler, load.__name__) for code, load in pickle._Unpickler.dispatch.items()
}
OPCODES |= {code: lambda self, form=form: self._string(*form) for code, form in LONG_STRINGS.items()}
