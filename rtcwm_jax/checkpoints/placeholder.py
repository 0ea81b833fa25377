"""What stands in for an object that `parity.load` does not rebuild."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Placeholder:
    """An inert stand-in for an object, class or function that a file names. Nothing is imported or called.

    Attributes:
        name: the class or function, such as `"argparse.Namespace"`.
        arguments: what torch would have called it with.
        state: what torch would have given the result, which is usually a dict of its attributes.
        items: the elements of a list or set, or the (key, value) pairs of a dict.
    """

    name: str
    arguments: tuple[Any, ...] = field(default=(), repr=False)
    state: Any = field(default=None, repr=False)
    items: list[Any] = field(default_factory=list, repr=False)


class Unsupported(Exception):
    """A valid object that NumPy and plain Python cannot hold. It is refused, or gets a `Placeholder`."""

    def __init__(self, name: str, refusal: str | None = None) -> None:
        self.name = name
        what = (
            refusal
            or f"{name[:200]!r}: only dense tensors, arrays and plain data are read, and no code is run"
        )
        super().__init__(f"refused {what}. To read the rest, call parity.load with unknown='placeholder'")
