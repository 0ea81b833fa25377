"""`python -m parity record|validate`."""

import argparse
import sys
from pathlib import Path

from parity.fixture_format import COMMITTED
from parity.validate import validate
from rtcwm_jax.predictor_data import CANDIDATE_BLOCK_IDS


def _block_ids(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in text.split(","))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m parity", description="To compare results, run `pytest parity/`."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser(
        "record", help="run the PyTorch originals and save the fixtures; needs torch"
    )
    recording.add_argument("--originals", type=Path, metavar="DIR", help="where the five files import from")
    recording.add_argument("--self-forcing", type=Path, metavar="DIR", help="a checkout of Self-Forcing")
    recording.add_argument("--out", type=Path, default=COMMITTED, metavar="DIR", help="default: %(default)s")
    checking = commands.add_parser("validate", help="check files or folders of predictor data")
    checking.add_argument("paths", type=Path, nargs="+", metavar="PATH")
    checking.add_argument(
        "--blocks",
        type=_block_ids,
        default=CANDIDATE_BLOCK_IDS,
        metavar="N,N",
        help="the blocks that a case file must hold; default: %(default)s",
    )
    arguments = parser.parse_args(argv)
    if arguments.command == "validate":
        return 0 if validate(arguments.paths, arguments.blocks) else 1
    if arguments.originals is None and arguments.self_forcing is None:
        recording.error("pass --originals, --self-forcing or both")
    try:
        from parity.record import record

        record(arguments.originals, arguments.out, arguments.self_forcing)
    except ModuleNotFoundError as error:
        parser.error(
            f"{error}. Recording needs torch. --originals also needs numba, pytest and the five files, "
            "and --self-forcing needs einops and wan/modules/"
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
