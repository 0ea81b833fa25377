"""Imports files of Self-Forcing or LongLive so that they run on a CPU, in float32."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from torch.nn.attention.flex_attention import flex_attention

_PACKAGES = ("wan", "wan.modules", "utils", "pipeline")
# These need a GPU, or the weights of the text encoder and the VAE.
_UNUSED = ("demo_utils.memory", "utils.memory", *(f"wan.modules.{x}" for x in ("t5", "tokenizers", "vae")))


def import_from(checkout: Path, *names: str) -> list[Any]:
    """Imports the named modules without their packages' `__init__`, and forgets any other checkout."""
    for name in [name for name in sys.modules if name.partition(".")[0] in _PACKAGES]:
        del sys.modules[name]
    for name in _PACKAGES:
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(checkout.resolve().joinpath(*name.split(".")))]
    sys.modules.update({name: mock.MagicMock() for name in _UNUSED})
    causal: Any = importlib.import_module("wan.modules.causal_model")
    own = causal.attention

    def attention(q: Any, k: Any, v: Any, k_lens: None = None) -> Any:
        return own(q, k, v, dtype=q.dtype)  # By default it rounds to bfloat16.

    vars(causal).update(attention=attention, flex_attention=flex_attention)  # Theirs is compiled for a GPU.
    vars(sys.modules["wan.modules.model"]).update(flash_attention=attention)
    return [importlib.import_module(name) for name in names]
