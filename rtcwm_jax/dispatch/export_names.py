"""Lets `jax.export` serialize a function that takes or returns our masks, caches or packed spans.

Every pytree class of the packages below is registered as "rtcwm_jax.<its class name>", with its static
fields as JSON. Those names, and the order of each class's fields, are therefore a stored format.
"""

import base64
import dataclasses
import json
import sys
from typing import Any

import jax
import numpy as np

from rtcwm_jax.geometry import Geometry

VERSION = 1
_PACKAGES = ("rtcwm_jax.masks.", "rtcwm_jax.span.", "rtcwm_jax.streaming.")
_kinds: dict[str, Any] = {"Geometry": Geometry}


def field_names(kind: Any) -> tuple[str, ...]:
    """Those of a dataclass or a named tuple; none for any other type."""
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return getattr(kind, "_fields", ())


def _to_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if names := field_names(type(value)):
        fields = {name: _to_json(getattr(value, name)) for name in names}
        return {"kind": type(value).__name__, "fields": fields}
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
    kind, fields = _kinds[value["kind"]], {name: _from_json(x) for name, x in value["fields"].items()}
    if issubclass(kind, tuple):
        return kind(**fields)
    instance = object.__new__(kind)  # as it was, whatever its constructor takes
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


def register_all() -> None:
    """To be called once the packages are imported."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_PACKAGES)]
    found = {
        kind.__name__: kind
        for module in modules
        for kind in vars(module).values()
        if isinstance(kind, type) and kind.__module__ == module.__name__ and jax.tree_util.is_tree_node(kind)
    }
    for name in found.keys() - _kinds.keys():
        kind = _kinds[name] = found[name]
        if issubclass(kind, tuple):
            jax.export.register_namedtuple_serialization(kind, serialized_name=f"rtcwm_jax.{name}")
        else:
            jax.export.register_pytree_node_serialization(
                kind,
                serialized_name=f"rtcwm_jax.{name}",
                serialize_auxdata=_serialize,
                deserialize_auxdata=_deserialize,
            )
