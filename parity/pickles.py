"""Rebuild plain data from a pickle, calling nothing but the constructors it is given.

`pickle.Unpickler` with an allow-list still lets a file set attributes on the allowed objects, allocate what
it declares, and crash the process by hashing a deep tuple. So this walks the opcodes that `pickletools`
parses, and gives meaning only to those that data needs.
"""

import pickletools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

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
class Constructor:
    """A function that a pickle may call. `hashes` marks one that hashes the items of its first argument."""

    build: Callable[..., Any]
    hashes: bool = False


@dataclass
class AwaitingState:
    """An object that exists only once the pickle gives its state, as NumPy's arrays and dtypes do."""

    finish: Callable[[Any], Any]
    value: Any = None


def expect(value: Any, kind: Any, what: str) -> Any:
    """`value`, if it has the right type. Only the type is shown: the value itself could be endless."""
    if not isinstance(value, kind):
        raise ValueError(f"damaged: {what} is a {type(value).__name__}")
    return value


def unpickle(stream: BinaryIO, names: Mapping[str, Any], persistent: Callable[[Any], Any]) -> Any:
    """Read one pickle. `names` maps each allowed `module.name` to a value or a `Constructor`."""
    machine = _Machine(names, persistent)
    start = stream.tell()
    for opcode, argument, position in _opcodes(stream):
        machine.allowance = _FREE_WORK + _WORK_PER_BYTE * (position - start)
        try:
            if opcode.name == "STOP":
                return machine.stack.pop()
            machine.step(opcode.name, argument)
        except (LookupError, TypeError, OverflowError) as error:
            raise ValueError(f"damaged: {opcode.name} at byte {position} of its pickle ({error})") from error


def _opcodes(stream: BinaryIO) -> Iterable[tuple[pickletools.OpcodeInfo, Any, Any]]:
    try:
        yield from pickletools.genops(stream)
    except ValueError as error:
        raise ValueError(f"truncated or damaged: {str(error)[:200]}") from error


class _Machine:
    def __init__(self, names: Mapping[str, Any], persistent: Callable[[Any], Any]) -> None:
        self.names, self.persistent = names, persistent
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.work = self.allowance = 0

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
                items = self.operands(opcode)
                expect(self.stack[-1], list, "what should be a list").extend(items)
            case "SETITEM" | "SETITEMS":
                items = self.operands(opcode)
                target = expect(self.stack[-1], dict, "what should be a dict")
                for key, value in zip(self.hashable(items[::2]), items[1::2], strict=True):
                    target[key] = value
            case "ADDITEMS":
                items = self.operands(opcode)
                expect(self.stack[-1], set, "what should be a set").update(self.hashable(items))
            case "BUILD":
                self.set_state(self.stack.pop())
            case _:
                value = self.produce(opcode, argument)  # may switch self.stack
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
                return frozenset(self.hashable(self.operands(opcode)))
            case "BINGET" | "LONG_BINGET":
                value = self.memo[argument]
                return value.value if isinstance(value, AwaitingState) else value
            case "GLOBAL":
                return self.look_up(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                name, module = (expect(self.stack.pop(), str, "a class name") for _ in range(2))
                return self.look_up(module, name)
            case "BINPERSID":
                return self.persistent(self.stack.pop())
            case "REDUCE" | "NEWOBJ":
                arguments = expect(self.stack.pop(), tuple, "an argument list")
                return self.call(expect(self.stack.pop(), Constructor, "a constructor"), arguments)
        raise ValueError(
            f"holds the pickle opcode {opcode}, which plain data in protocols 2 to 5 does not need"
        )

    def operands(self, opcode: str) -> list[Any]:
        if opcode in _OPERAND_COUNTS:
            return [self.stack.pop() for _ in range(_OPERAND_COUNTS[opcode])][::-1]
        items, self.stack = self.stack, self.outer_stacks.pop()
        return items

    def look_up(self, module: str, name: str) -> Any:
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full_name not in self.names:
            raise ValueError(
                f"refused {full_name[:200]!r}: only dense tensors, arrays and plain containers are read, "
                "and no code is run. Save a state_dict(), or turn the object into a dict"
            )
        return self.names[full_name]

    def call(self, constructor: Constructor, arguments: tuple[Any, ...]) -> Any:
        for argument in arguments:
            self.spend(len(argument) if isinstance(argument, str | bytes | list | tuple | dict) else 1)
        if constructor.hashes and arguments:
            self.hashable(expect(arguments[0], list | dict, "a collection's content"))
        return constructor.build(*arguments)

    def set_state(self, state: Any) -> None:
        target = expect(self.stack[-1], AwaitingState | OrderedDict, "an object with attributes")
        if isinstance(target, AwaitingState):
            self.stack[-1] = target.value = self.call(Constructor(lambda *parts: target.finish(parts)), state)
        elif "_metadata" in expect(state, dict, "a state dict's attributes"):
            target._metadata = state["_metadata"]

    def hashable(self, keys: Any, depth: int = 0) -> Any:
        """`keys`, once it is sure that hashing and comparing them is quick."""
        if depth > MAX_KEY_DEPTH:
            raise ValueError(f"holds a key nested more than {MAX_KEY_DEPTH} deep")
        for key in keys:
            self.spend(1 + (key.bit_length() // 64 if isinstance(key, int) else 0))
            if isinstance(key, tuple | frozenset):
                self.hashable(key, depth + 1)
        return keys

    def spend(self, work: int) -> None:
        self.work += work
        if self.work > self.allowance:
            raise ValueError(f"expands to more than {_WORK_PER_BYTE} items for each byte of its pickle")
