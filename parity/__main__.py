"""`python -m parity record|model|validate`."""

import argparse
import sys
from pathlib import Path

from parity.fixture_format import COMMITTED
from parity.model_command import LIMITS, compare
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
    recording.add_argument("--longlive", type=Path, metavar="DIR", help="a checkout of LongLive v1.0")
    recording.add_argument("--diffusers", action="store_true", help="record diffusers' Wan and H3")
    recording.add_argument("--out", type=Path, default=COMMITTED, metavar="DIR", help="default: %(default)s")
    comparing = commands.add_parser("model", help="compare rj.models with diffusers on your own weights")
    comparing.add_argument("checkpoint", type=Path, help="any file or folder that from_pretrained takes")
    comparing.add_argument(
        "--dtype", choices=list(LIMITS), default="float32", help="ours; default: %(default)s"
    )
    comparing.add_argument("--network", help="which of the file's networks, such as generator_ema")
    comparing.add_argument("--heads", type=int, help="Wan's, if they are not the width over 128")
    comparing.add_argument("--qkv-order", choices=["stacked", "interleaved"], help="for H3's native files")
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
    if arguments.command == "model":
        options = {
            x: given for x in ("network", "heads", "qkv_order") if (given := vars(arguments)[x]) is not None
        }
        try:
            return 0 if compare(arguments.checkpoint, arguments.dtype, **options) else 1
        except ModuleNotFoundError as error:
            comparing.error(f"{error}. Comparing needs `pip install torch 'diffusers>=0.44' accelerate`")
        except (OSError, TypeError, ValueError) as error:
            comparing.error(str(error))
    sources = {name: vars(arguments)[name] for name in ("originals", "self_forcing", "longlive", "diffusers")}
    if not any(sources.values()):
        recording.error("pass at least one of --originals, --self-forcing, --longlive and --diffusers")
    try:
        from parity.record import record

        record(arguments.out, **sources)
    except ModuleNotFoundError as error:
        parser.error(
            f"{error}. Recording needs torch. --originals also needs numba, pytest and the five files, "
            "and the others need diffusers, peft, einops and a whole checkout"
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
