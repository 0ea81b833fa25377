"""Formats the report's words, figures and tables."""

import itertools
import re
from collections.abc import Sequence

from benchmarks.records import TRAINING, Record


def text(words: str) -> str:
    return "".join(f"\\{letter}" if letter in "\\|<>[]*`" else letter for letter in " ".join(words.split()))


def table(head: Sequence[str], rows: Sequence[Sequence[str]], *, numbers: range = range(0)) -> str:
    """Takes short rows, and leaves out empty columns. Those in `numbers` are aligned to the right."""
    rule = ["---:" if index in numbers else "---" for index in range(len(head))]
    columns = [each for each in itertools.zip_longest(head, rule, *rows, fillvalue="") if any(each[2:])]
    return "\n".join(f"| {' | '.join(row).rstrip(' |')} |" for row in zip(*columns, strict=True))


def milliseconds(ms: float) -> str:
    return f"{ms:.{1 if ms >= 20 else 2 if ms >= 1 else 3}f}"


def tflops(contender: Record, comparison: Record) -> str:
    """Returns nothing for a call under a budget, which skips some of the work that is counted."""
    does_it_all = comparison["flops"] and "budget=" not in contender["name"]
    return f"{comparison['flops'] / contender['ms'] / 1e9:.0f}" if does_it_all else ""


def frames_a_second(contender: Record, comparison: Record) -> str:
    """Returns nothing for training, which is timed on a few of a model's blocks."""
    is_stream = comparison.get("frames") and comparison["name"] != TRAINING
    return f"{comparison['frames'] / contender['ms'] * 1e3:.1f}" if is_stream else ""


def work(case: Record, comparison: Record) -> str:
    return case["title"] + ", with backward" * (
        comparison["name"] == TRAINING and not comparison.get("frames")
    )


def without_build(contender: Record) -> str:
    return re.sub(r" \(.*\)$", "", contender["name"])
