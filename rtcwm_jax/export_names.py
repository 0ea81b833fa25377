"""The names under which `jax.export` stores the masks, caches and packed spans in a function's signature.

`STORED` is the format, so classes and their fields can be renamed or moved freely. Fields are matched by
position: adding one or changing their order needs a new `VERSION` that still reads the old one.
"""

import base64
import dataclasses
import json
from typing import Any

import jax
import numpy as np

from rtcwm_jax.backends.eight_bit import Calibration, EightBit
from rtcwm_jax.geometry import Geometry
from rtcwm_jax.masks.block_causal import BlockCausalMask
from rtcwm_jax.masks.block_selection import BlockSelection
from rtcwm_jax.masks.combination import Combination
from rtcwm_jax.masks.df_mask import DenseDF, PaddedSpanMask, Span, StaticSpanMask
from rtcwm_jax.masks.documents import PaddedDocuments, SegmentDocuments, SegmentIds, StaticDocuments
from rtcwm_jax.masks.from_function import RuleMask, StaticRuleMask, UnsharedRuleMask
from rtcwm_jax.masks.run_mask import PaddedRunMask, StaticRunMask
from rtcwm_jax.masks.selection_within import SelectionWithin
from rtcwm_jax.masks.window import Window
from rtcwm_jax.span.packing import PackedSpan, Parts
from rtcwm_jax.span.parts import PackedSpanMask, ShortConditionsMask
from rtcwm_jax.span.positions import Placer
from rtcwm_jax.streaming.kv_cache import KVCache, QuantizedKVCache
from rtcwm_jax.streaming.ring import Ring
from rtcwm_jax.streaming.rolling_cache import QuantizedRollingCache, RollingCache

VERSION = 1

_RUNS = "_q_lengths _kv_lengths _allows"
_SPAN = "head_rows duv_rows audio_rows n_chunks"
_STATIC_SPAN = f"{_SPAN} static_sees_first first_chunk geometry"
# Each class, with its stored name and then the stored names of its fields.
STORED: dict[Any, str] = {
    BlockSelection: "BlockSelection keep block_q block_kv seq_q seq_kv",
    Calibration: "Calibration center spread level",
    Combination: "Combination _operands _sign",
    DenseDF: f"DenseDF {_STATIC_SPAN}",
    EightBit: "EightBit codes scales dtype",
    BlockCausalMask: "FrameMask _frame_rows _chunks _window _sink _forced",
    Geometry: "Geometry frame_rows chunk_frames span_chunks positions",
    KVCache: "KVCache static_k static_v static_rows _proxy _video geometry",
    PackedSpan: "PackedSpan x mask positions _proxy_rows _placer",
    PackedSpanMask: "PackedSpanMask _span capacity geometry _room _proxy_chunks",
    PaddedDocuments: "PaddedDocuments _lengths _capacity",
    PaddedRunMask: f"PaddedRunMask {_RUNS} _capacities _labels _staircase _most_patterns",
    PaddedSpanMask: "PaddedSpanMask _span capacity geometry",
    Parts: "Parts head duv audio video",
    Placer: "Placer geometry video_grid proxy_grid picture_grid",
    QuantizedKVCache: "QuantizedKVCache static_rows proxy video geometry static_k static_v calibration",
    QuantizedRollingCache: "QuantizedRollingCache recent sink_k sink_v calibration",
    Ring: "Ring k v pushed places unit_rows",
    RollingCache: "RollingCache sink_k sink_v _recent",
    RuleMask: "RuleMask _choice _tables",
    SegmentDocuments: "SegmentDocuments _opens",
    SegmentIds: "SegmentIds _ids _returns _cost _limit",
    SelectionWithin: "SelectionWithin _operands _sign",
    ShortConditionsMask: f"ShortConditionsMask {_STATIC_SPAN} _proxy_chunks",
    Span: f"Span {_SPAN} first_chunk static_sees_first",
    StaticDocuments: "StaticDocuments _lengths",
    StaticRuleMask: "StaticRuleMask _shape _slots _patterns",
    StaticRunMask: f"StaticRunMask {_RUNS} _labels",
    StaticSpanMask: f"StaticSpanMask {_STATIC_SPAN}",
    UnsharedRuleMask: "UnsharedRuleMask _choice _tables _single",
    Window: "Window _q_rows _kv_rows _left _right",
}


def _name(cls: Any) -> str:
    return STORED[cls].split()[0]


def _attributes(cls: Any) -> dict[str, str]:
    """Maps each stored field name to the attribute that holds that field today."""
    own = cls._fields if issubclass(cls, tuple) else [field.name for field in dataclasses.fields(cls)]
    return dict(zip(STORED[cls].split()[1:], own, strict=True))


def _to_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if (cls := type(value)) in STORED:
        fields = {stored: _to_json(getattr(value, own)) for stored, own in _attributes(cls).items()}
        return {"kind": _name(cls), "fields": fields}
    if isinstance(value, tuple):
        return [_to_json(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_from_json, value))
    if not isinstance(value, dict):
        return value
    if "bytes" in value:
        return base64.b64decode(value["bytes"])
    (cls,) = (cls for cls in STORED if _name(cls) == value["kind"])
    fields = {own: _from_json(value["fields"][stored]) for stored, own in _attributes(cls).items()}
    if issubclass(cls, tuple):
        return cls(**fields)
    instance = object.__new__(cls)  # A constructor may take other arguments than the fields.
    vars(instance).update(fields)
    return instance


def _serialize(static: Any) -> bytes:
    return json.dumps({"version": VERSION, "static": _to_json(static)}).encode()


def _deserialize(data: bytes) -> Any:
    stored = json.loads(data)
    if stored["version"] != VERSION:
        raise ValueError(
            f"the exported mask or cache has version {stored['version']}, and this release reads {VERSION}"
        )
    return _from_json(stored["static"])


def _register(cls: Any) -> None:
    name, register = f"rtcwm_jax.{_name(cls)}", jax.export.register_pytree_node_serialization
    if issubclass(cls, tuple):  # JAX's own registration of a named tuple would store today's field names.
        fields = json.dumps(list(_attributes(cls))).encode()
        register(
            cls,
            serialized_name=name,
            serialize_auxdata=lambda _: fields,
            deserialize_auxdata=json.loads,
            from_children=lambda _, children: cls(*children),
        )
    else:
        register(cls, serialized_name=name, serialize_auxdata=_serialize, deserialize_auxdata=_deserialize)


def register_later(stored: dict[Any, str]) -> None:
    """Adds classes whose modules import Flax, and so are imported only when they are needed."""
    STORED.update(stored)
    for cls in stored:
        _register(cls)


def register_all() -> None:
    for cls in filter(jax.tree_util.is_tree_node, STORED):
        _register(cls)
