"""Where the checkout and the tests' stored files are."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASE_0_1 = ROOT / "tests/release_0_1"
TORCH_FILES = ROOT / "tests/torch_files"
