"""Unpickling Trax's files into inert records. Nothing that a file names is imported or called."""

import collections
import io
import os
import pickle
from typing import Any, ClassVar, NoReturn

from rltask.values import checks

LIMIT_VARIABLE = "RLTASK_TRAX_MAX_BYTES"
_DEFAULT_LIMIT = 4 << 30
OBJECT_BYTES = 64  # About what a small Python object takes, so what each opcode is charged.
_MAX_STACK = 100_000  # Pickle fills a list or a dict 1,000 items at a time.

# What each allowed name stands for.
_ALLOWED = {
    **{f"trax.rl.task.{n}": n for n in ("Trajectory", "_TimeStep", "TimeStepBatch", "EnvInfo")},
    "numpy.dtype": "dtype",
    "numpy.ndarray": "ndarray",
    **{
        f"numpy.{core}.{module}.{name}": name
        for core in ("core", "_core")
        for module, name in (
            ("multiarray", "_reconstruct"),
            ("multiarray", "scalar"),
            ("numeric", "_frombuffer"),
        )
    },
    "jax._src.array._reconstruct_array": "jax",
    "collections.OrderedDict": "OrderedDict",  # An observation of gym's Dict space.
    "builtins.getattr": "getattr",
}

_OPCODES = """PROTO FRAME STOP MARK POP POP_MARK NONE NEWTRUE NEWFALSE BININT BININT1 BININT2 LONG1
    BINFLOAT SHORT_BINUNICODE BINUNICODE BINUNICODE8 SHORT_BINBYTES BINBYTES BINBYTES8 EMPTY_LIST
    APPEND APPENDS EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_DICT MEMOIZE BINPUT LONG_BINPUT
    BINGET LONG_BINGET GLOBAL STACK_GLOBAL""".split()  # noqa: SIM905


class Refused(Exception):
    """A file that may be sound, but that this reader will not take. The message says why."""


class Budget:
    """How many more bytes one file may become."""

    def __init__(self) -> None:
        given = os.environ.get(LIMIT_VARIABLE, str(_DEFAULT_LIMIT))
        if not given.isdecimal():
            raise checks.refuse(LIMIT_VARIABLE, given, "it must be a number of bytes.")
        self.limit = self.left = int(given)

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise Refused(
                f"it unpacks to more than the limit of {self.limit:,} bytes. If you trust it and "
                f"have the memory, set the environment variable {LIMIT_VARIABLE} higher"
            )


class Name:
    """A global that a file names. `kind` is None unless it is allowed."""

    __slots__ = ("kind", "text")

    def __init__(self, text: str) -> None:
        self.text, self.kind = text, _ALLOWED.get(text)

    def refuse(self) -> NoReturn:
        raise Refused(
            f"it names {self.text[:200]!r}, which is refused. Only Trax's trajectories of numbers, "
            "arrays, text, dicts and tuples are read"
        )


class Call:
    """A call that a file asks for, with the state that it then gives the result."""

    __slots__ = ("arguments", "kind", "state")

    def __init__(self, kind: str, arguments: tuple[Any, ...]) -> None:
        self.kind, self.arguments = kind, arguments
        self.state: Any = None


class _Metered:
    """A file that is charged for each read before it makes it."""

    def __init__(self, file: io.BufferedIOBase, budget: Budget) -> None:
        self._file, self._budget = file, budget

    def read(self, size: int) -> bytes:
        self._budget.spend(size)
        return self._file.read(size)

    def readline(self) -> bytes:
        return self._file.readline(1024)


class _Unpickler(pickle._Unpickler):  # noqa: SLF001 (It has no public name.)
    """An unpickler of few opcodes. It builds on Python's, since the C one lets none be refused."""

    stack: list[Any]
    metastack: list[Any]
    read: Any
    pop_mark: Any
    _inherited: ClassVar[Any] = pickle._Unpickler.dispatch  # noqa: SLF001 (As above.)

    def __init__(self, file: io.BufferedIOBase, budget: Budget) -> None:
        super().__init__(_Metered(file, budget))
        self._budget = budget
        self._names: dict[str, Name] = {}
        self.strangers: list[Name] = []  # The names that are not allowed.
        self._converters: set[Name] = set()
        codes = (getattr(pickle, name)[0] for name in _OPCODES)
        self._handlers = {code: self._inherited[code] for code in codes} | {
            pickle.REDUCE[0]: _Unpickler._call,
            pickle.NEWOBJ[0]: _Unpickler._call,
            pickle.BUILD[0]: _Unpickler._build,
            pickle.SETITEM[0]: _Unpickler._set_item,
            pickle.SETITEMS[0]: _Unpickler._set_items,
            pickle.BYTEARRAY8[0]: self._inherited[pickle.BINBYTES8[0]],
        }
        self.dispatch = self  # type: ignore[misc, assignment]

    def __getitem__(self, opcode: int) -> Any:
        """Stands in for the table of handlers, so that it sees every opcode."""
        self._budget.spend(OBJECT_BYTES)
        if opcode not in self._handlers:
            raise pickle.UnpicklingError(f"it has the opcode {opcode:#04x}")
        if len(self.stack) + len(self.metastack) > _MAX_STACK:
            raise pickle.UnpicklingError("it piles up too many values")
        return self._handlers[opcode]

    def find_class(self, module: str, name: str) -> Name:
        if (text := f"{module}.{name}") not in self._names:
            self._names[text] = Name(text)
            if self._names[text].kind is None:
                self.strangers.append(self._names[text])
        return self._names[text]

    def _call(self) -> None:
        arguments, name = self.stack.pop(), self.stack.pop()
        if type(name) is not Name or type(arguments) is not tuple:
            raise pickle.UnpicklingError("it calls something that is not a name")
        if name.kind is None or (name.kind == "getattr" and not _is_default_converter(arguments)):
            name.refuse()
        is_dict = name.kind == "OrderedDict" and not arguments
        self.stack.append(collections.OrderedDict() if is_dict else Call(name.kind, arguments))

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if type(target) is not Call:
            raise pickle.UnpicklingError("it gives a state to something that has none")
        target.state = state
        # A trajectory that was sampled names the user's timestep_to_np, which is never needed.
        if target.kind == "Trajectory" and (cached := state.get("_cached_to_np_args")):
            self._converters.update(item for item in cached[1:2] if type(item) is Name)

    def _set_item(self) -> None:
        self._fill([self.stack.pop(-2), self.stack.pop()])

    def _set_items(self) -> None:
        self._fill(self.pop_mark())

    def _fill(self, items: list[Any]) -> None:
        # Hashing a deep or much-shared tuple would overflow the stack, or never end.
        if not all(type(key) in (str, int) for key in items[::2]):
            raise pickle.UnpicklingError("it has a dict whose keys are not text or integers")
        self.stack[-1].update(zip(items[::2], items[1::2], strict=True))

    def refuse_strangers(self) -> None:
        for name in self.strangers:
            if name not in self._converters:
                name.refuse()


def _is_default_converter(arguments: tuple[Any, ...]) -> bool:
    """Says whether getattr is asked for the one bound method that Trax caches."""
    match arguments:
        case Call(kind="Trajectory"), str("_default_timestep_to_np"):
            return True
    return False


def load(file: io.BufferedIOBase, budget: Budget) -> Any:
    """Returns built-in values, with a Call for each other object."""
    unpickler = _Unpickler(file, budget)
    try:
        return unpickler.load()
    finally:
        unpickler.refuse_strangers()  # That says more than whatever else went wrong.
        del unpickler.dispatch  # Frees its memo now, and not at the next collection of cycles.
