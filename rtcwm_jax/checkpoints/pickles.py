"""Rebuilds plain data from a pickle, calling nothing but the constructors it is given.

`pickle.Unpickler` with an allow-list still lets a file set attributes on the allowed objects, allocate what
it declares, and crash the process by hashing a deep tuple. So this walks the opcodes that `pickletools`
parses, and gives meaning only to those that data needs.
"""

import pickletools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from rtcwm_jax.checkpoints.placeholder import Placeholder, Unsupported

MAX_KEY_DEPTH = 32
# A pickle can name one large object many times; copying or hashing it each time must stay linear in the file.
_WORK_PER_BYTE, _FREE_WORK = 32, 4096

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "BINFLOAT"),
    *("BINSTRING", "SHORT_BINSTRING", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
_OPERAND_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}


@dataclass(frozen=True)
class Name:
    """What a `module.name` means in a pickle."""

    build: Callable[..., Any] | None = None  # This is what calling the name does.
    value: Any = None  # This is the name as data. Without it, only a `Placeholder` can stand for the name.
    hashes: bool = False  # If true, `build` hashes the items of its first argument.


@dataclass
class AwaitingState:
    """An object that exists only once the pickle gives its state, as NumPy's arrays and dtypes do."""

    finish: Callable[..., Any]
    value: Any = None


def expect(value: Any, kind: Any, what: str) -> Any:
    """Returns `value` if it has the right type. An error shows only the type, since a value can be huge."""
    if isinstance(value, kind):
        return value
    if isinstance(value, Placeholder):
        raise Unsupported(value.name)
    raise ValueError(f"damaged: {what} is a {type(value).__name__}")


def unpickle(
    stream: BinaryIO,
    names: Mapping[str, Name],
    persistent: Callable[[Any], Any],
    placeholders: bool = False,
    copy_limit: int = 0,
) -> Any:
    """Reads one pickle. What `names` lacks is refused, unless `placeholders` may stand in for it.

    Making its arrays contiguous may take `copy_limit` bytes.
    """
    machine = _Machine(names, persistent, placeholders)
    machine.bytes_left = copy_limit
    start = stream.tell()
    for opcode, argument, position in _opcodes(stream):
        machine.allowance = _FREE_WORK + _WORK_PER_BYTE * (position - start)
        try:
            if opcode.name == "STOP":
                return machine.finished(machine.stack.pop())
            machine.step(opcode.name, argument)
        except Unsupported as error:
            raise ValueError(str(error)) from None
        except (LookupError, TypeError, OverflowError) as error:
            raise ValueError(f"damaged: {opcode.name} at byte {position} of its pickle ({error})") from error


def _opcodes(stream: BinaryIO) -> Iterable[tuple[pickletools.OpcodeInfo, Any, Any]]:
    try:
        yield from pickletools.genops(stream)
    except ValueError as error:
        raise ValueError(f"truncated or damaged: {str(error)[:200]}") from error


def _parts(value: Any) -> Iterable[Any]:
    match value:
        case dict():
            return [*value, *value.values(), getattr(value, "_metadata", None)]
        case list() | tuple() | set() | frozenset():
            return value
        case slice():
            return value.start, value.stop, value.step
    return ()


class _Machine:
    def __init__(
        self, names: Mapping[str, Name], persistent: Callable[[Any], Any], placeholders: bool
    ) -> None:
        self.names, self.persistent, self.placeholders = names, persistent, placeholders
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.mentioned: dict[Placeholder | type, str] = {}  # These classes and functions may be called.
        self.work = self.allowance = self.bytes_left = 0

    def step(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "PROTO" | "FRAME":
                pass
            case "MARK":
                self.outer_stacks.append(self.stack)
                self.stack = []
            case "POP":
                self.stack.pop()
            case "POP_MARK":
                self.operands(opcode)
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = self.stack[-1]
            case "APPEND" | "APPENDS":
                self.fill(list, self.operands(opcode))
            case "SETITEM" | "SETITEMS":
                items = self.operands(opcode)
                self.fill(dict, list(zip(map(self.key, items[::2]), items[1::2], strict=True)))
            case "ADDITEMS":
                self.fill(set, list(map(self.key, self.operands(opcode))))
            case "BUILD":
                self.set_state(self.stack.pop())
            case _:
                value = self.produce(opcode, argument)  # This may replace `self.stack`.
                self.stack.append(value)

    def produce(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case _ if opcode in _LITERALS:
                return argument
            case _ if opcode in _CONSTANTS:
                return _CONSTANTS[opcode]
            case _ if opcode in _EMPTY:
                return _EMPTY[opcode]()
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self.operands(opcode))
            case "FROZENSET":
                return frozenset(map(self.key, self.operands(opcode)))
            case "BINGET" | "LONG_BINGET":
                value = self.memo[argument]
                return value.value if isinstance(value, AwaitingState) else value
            case "GLOBAL":
                return self.look_up(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                name, module = (expect(self.stack.pop(), str, "a class name") for _ in range(2))
                return self.look_up(module, name)
            case "BINPERSID":
                return self.run(self.persistent, (self.stack.pop(),))
            case "REDUCE" | "NEWOBJ":
                arguments = expect(self.stack.pop(), tuple, "an argument list")
                return self.call(self.stack.pop(), arguments)
            case "NEWOBJ_EX":
                keywords, positional = self.stack.pop(), self.stack.pop()
                name = expect(self.stack.pop(), Placeholder, "a class that takes keywords").name
                return self.stand_in(Unsupported(name), (positional, keywords))
            case "OBJ":
                callee, *rest = self.operands(opcode)
                return self.call(callee, tuple(rest))
        raise ValueError(
            f"holds the pickle opcode {opcode}, which plain data in protocols 2 to 5 does not need"
        )

    def operands(self, opcode: str) -> list[Any]:
        if opcode in _OPERAND_COUNTS:
            return [self.stack.pop() for _ in range(_OPERAND_COUNTS[opcode])][::-1]
        items, self.stack = self.stack, self.outer_stacks.pop()
        return items

    def fill(self, kind: type, items: list[Any]) -> None:
        target = expect(self.stack[-1], kind | Placeholder, f"what should be a {kind.__name__}")
        if isinstance(target, Placeholder):
            target.items += items
        elif kind is list:
            target += items
        elif kind is set:
            target.update(items)
        else:
            for key, value in items:  # A Counter's `update` would count the pairs.
                target[key] = value

    def look_up(self, module: str, name: str) -> Any:
        self.spend(len(module) // 64 + len(name) // 64)
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full_name not in self.names:
            return self.stand_in(Unsupported(full_name))
        value = self.names[full_name].value
        value = Placeholder(full_name) if value is None else value
        self.mentioned[value] = full_name
        return value

    def call(self, callee: Any, arguments: tuple[Any, ...]) -> Any:
        if expect(callee, Placeholder | type, "a constructor") not in self.mentioned:
            return self.stand_in(Unsupported(callee.name), arguments)
        meaning = self.names[self.mentioned[callee]]
        if meaning.build is None:
            return self.stand_in(Unsupported(self.mentioned[callee]), arguments)
        if meaning.hashes and arguments:
            content = expect(arguments[0], list | dict, "a collection's content")
            keys = list(map(self.key, content))
            arguments = (keys if isinstance(content, list) else content, *arguments[1:])
        return self.run(meaning.build, arguments)

    def run(self, build: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        for argument in arguments:
            self.spend(len(argument) if isinstance(argument, str | bytes | list | tuple | dict) else 1)
        try:
            return self.contiguous(build(*arguments))
        except Unsupported as unsupported:
            return self.stand_in(unsupported, arguments)

    def contiguous(self, value: Any) -> Any:
        """Copies a strided view, since safetensors and others write an array's memory as it lies."""
        if not isinstance(value, np.ndarray) or value.flags.c_contiguous:
            return value
        if value.nbytes > self.bytes_left:
            raise Unsupported("torch.Tensor", f"a view of shape {value.shape}, which is too large to copy")
        self.bytes_left -= value.nbytes
        copy = value.copy()
        copy.flags.writeable = False
        return copy

    def stand_in(self, unsupported: Unsupported, arguments: tuple[Any, ...] = ()) -> Placeholder:
        if not self.placeholders:
            raise unsupported
        return Placeholder(unsupported.name, arguments)

    def set_state(self, state: Any) -> None:
        target = self.stack[-1]
        if isinstance(target, AwaitingState):
            self.stack[-1] = target.value = self.run(target.finish, expect(state, tuple, "a state"))
        elif isinstance(target, Placeholder) and target not in self.mentioned:
            target.state = state
        elif not isinstance(target, OrderedDict):
            raise ValueError("damaged: it gives attributes to a class or to plain data")
        elif "_metadata" in expect(state, dict, "a state dict's attributes"):
            vars(target)["_metadata"] = state["_metadata"]

    def key(self, key: Any, depth: int = 1) -> Any:
        """Returns `key`, after making sure that hashing and comparing it is possible and quick."""
        if depth > MAX_KEY_DEPTH:
            raise ValueError(f"holds a key nested more than {MAX_KEY_DEPTH} deep")
        self.spend(1 + (key.bit_length() // 64 if isinstance(key, int) else 0))
        if isinstance(key, tuple | frozenset):
            return type(key)([self.key(part, depth + 1) for part in key])
        if isinstance(key, slice):  # A slice is hashed by its parts from Python 3.12, and not at all before.
            key = slice(*self.key(_parts(key), depth))
        if isinstance(key, Hashable):
            return key
        name = "torch.Tensor" if hasattr(key, "strides") else f"builtins.{type(key).__name__}"
        refusal = f"a {name} as a key or in a set, since what it becomes here cannot be hashed"
        return self.stand_in(Unsupported(name, refusal), (key,))

    def finished(self, tree: Any) -> Any:
        """Returns `tree`, and raises if it still holds a building block, such as the class `torch.Tensor`."""
        waiting, seen = [tree], set()
        while waiting:
            value = waiting.pop()
            if isinstance(value, AwaitingState):
                raise ValueError("damaged: a NumPy array or dtype has no content")
            if isinstance(value, Placeholder) and not self.placeholders:
                raise Unsupported(value.name)
            if id(value) not in seen and (parts := _parts(value)):
                seen.add(id(value))
                waiting += parts
        return tree

    def spend(self, work: int) -> None:
        self.work += work
        if self.work > self.allowance:
            raise ValueError(f"expands to more than {_WORK_PER_BYTE} items for each byte of its pickle")
