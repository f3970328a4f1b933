"""Reading pickles of built-in types, within limits that no file can get round.

Python's own unpickler would allocate whatever size a file states, and would overflow the C stack
on hashing a deep tuple.
"""

import pickle
import struct
from collections.abc import Callable
from typing import Any

MAX_OPCODES = 2**25
MAX_DEPTH = 128
_MAX_SHARING = 32  # What a pickle refers to several times may make it so much larger.


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _signed(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _by_code(**named: Any) -> dict[int, Any]:
    return {getattr(pickle, name)[0]: value for name, value in named.items()}


# The width of the size that comes first, and what the bytes after it become.
_SIZED: dict[int, tuple[int, Callable[[bytes], Any]]] = _by_code(
    SHORT_BINUNICODE=(1, _text),
    BINUNICODE=(4, _text),
    BINUNICODE8=(8, _text),
    SHORT_BINBYTES=(1, bytes),
    BINBYTES=(4, bytes),
    BINBYTES8=(8, bytes),
    LONG1=(1, _signed),
    LONG4=(4, _signed),
)
_NUMBERS = _by_code(
    BININT1=struct.Struct("<B"),
    BININT2=struct.Struct("<H"),
    BININT=struct.Struct("<i"),
    BINFLOAT=struct.Struct(">d"),
)
_NEW = _by_code(
    NONE=type(None),
    NEWFALSE=bool,
    NEWTRUE=lambda: True,
    EMPTY_LIST=list,
    EMPTY_DICT=dict,
    EMPTY_TUPLE=tuple,
)
_GETS, _SKIPPED = _by_code(BINGET=1, LONG_BINGET=4), _by_code(PROTO=1, FRAME=8)
# The kind of container, and how many values it takes from the stack. 0 is all since the last mark.
_FILLS = _by_code(
    TUPLE=(tuple, 0),
    TUPLE1=(tuple, 1),
    TUPLE2=(tuple, 2),
    TUPLE3=(tuple, 3),
    APPENDS=(list, 0),
    APPEND=(list, 1),
    SETITEMS=(dict, 0),
    SETITEM=(dict, 2),
)
_MEMOIZE, _MARK, _POP, _STOP = pickle.MEMOIZE + pickle.MARK + pickle.POP + pickle.STOP


def loads(data: bytes) -> Any:
    """Unpickles built-in types. Raises ValueError for anything else."""
    try:
        value = _run(data)
    except (IndexError, struct.error):
        raise ValueError("it is not a whole pickle") from None
    _check_extent(value, _MAX_SHARING * len(data))
    return value


def _run(data: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: list[Any] = []
    at = 0
    for _ in range(MAX_OPCODES):
        code, at = data[at], at + 1
        if code == _MEMOIZE:
            memo.append(stack[-1])
        elif width := _GETS.get(code):
            stack.append(memo[int.from_bytes(data[at : at + width], "little")])
            at += width
        elif number := _NUMBERS.get(code):
            stack += number.unpack_from(data, at)
            at += number.size
        elif sized := _SIZED.get(code):
            width, convert = sized
            start = at + width
            at = start + int.from_bytes(data[at:start], "little")
            if at > len(data):
                raise ValueError("a size in it reaches past its end")
            stack.append(convert(data[start:at]))
        elif fill := _FILLS.get(code):
            kind, count = fill
            _fill(stack, kind, len(stack) - count if count else marks.pop())
        elif code == _MARK:
            marks.append(len(stack))
        elif code in _NEW:
            stack.append(_NEW[code]())
        elif code in _SKIPPED:
            at += _SKIPPED[code]
        elif code == _POP:
            stack.pop()
        elif code == _STOP:
            return stack.pop()
        else:
            raise ValueError(f"it uses the pickle opcode {code:#04x}, which is refused")
    raise ValueError(f"it has more than {MAX_OPCODES:,} values")


def _fill(stack: list[Any], kind: Any, start: int) -> None:
    values = stack[start:]
    del stack[start:]
    if kind is tuple:
        stack.append(tuple(values))
    elif type(stack[-1]) is not kind:
        raise ValueError(f"it adds to something that is not a {kind.__name__}")
    elif kind is list:
        stack[-1] += values
    elif all(type(key) in (str, int) for key in values[::2]):
        stack[-1].update(zip(values[::2], values[1::2], strict=True))
    else:
        raise ValueError("it has a dict whose keys are not text or integers")


def _check_extent(value: Any, room: int) -> None:
    """Walks a value as its user will, so a part that is referred to twice counts twice."""
    level, seen = [value], 0
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for item in level:
            if (kind := type(item)) in (dict, list, tuple, str, bytes):
                if (room := room - len(item)) < 0:
                    raise ValueError(f"it unfolds to more than {_MAX_SHARING} times its size")
                if kind not in (str, bytes):
                    below += item.values() if kind is dict else item
                    if (seen := seen + len(item)) > MAX_OPCODES:
                        raise ValueError(f"it has more than {MAX_OPCODES:,} values")
        if not (level := below):
            return
    raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
