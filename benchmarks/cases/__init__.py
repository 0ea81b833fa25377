"""One module for each family of cases. A case is a function of (sizes, whether to time torch peers)."""

from collections.abc import Callable
from itertools import zip_longest

from benchmarks.cases import backends, dense, layer, masks, patches, prefill, selection, spans, streaming, wan
from benchmarks.harness import Case
from benchmarks.sizes import Sizes

# In the order of the report. In each family the most important come first.
_FAMILIES: dict[str, dict[str, Callable[[Sizes, bool], Case]]] = {
    "main": {
        "span": spans.real,
        "streaming": streaming.step,
        "selection": selection.random_tiles,
        "prefill": prefill.padded_batch,
    },
    "dense": dense.CASES,
    "spans": {
        "span-slower-peers": spans.slower_peers,
        "capacity": spans.capacity,
        "self-forcing": spans.self_forcing,
        "two-captions": spans.two_captions,
    },
    "models": {
        "wan-step": wan.layer_step,
        "rolling-cache": wan.rolling_cache,
        "jvp": spans.jvp,
        "layer": layer.training_step,
    },
    "masks": {
        "neighbourhood": masks.neighbourhood,
        "window": masks.window,
        "documents": masks.documents,
        "from-function": masks.from_function,
    },
    "backends": {
        "ampere-span": backends.ampere_span,
        "prefix-capacity": backends.prefix_capacity,
        "ampere-streaming": backends.ampere_streaming,
        "prefix-cache": backends.prefix_cache,
        "xla-span": backends.xla_span,
        "xla-selection": backends.xla_selection,
    },
    "images": {"patches": patches.on_device, "patches-cpu": patches.on_cpu},
    "siblings": dense.SIBLING_CASES,
}
CASES = {name: case for family in _FAMILIES.values() for name, case in family.items()}
FAMILIES = {name: list(family) for name, family in _FAMILIES.items()}
# One from each family in turn, so that a run that is cut short has the most important ones.
*_FIRST, _LAST = FAMILIES.values()
RUNNING_ORDER = [name for names in zip_longest(*_FIRST) for name in names if name] + _LAST
# It needs the most memory, so it starts as the other large cases end.
RUNNING_ORDER.sort(key=lambda name: name == "layer")
# These hold arrays of the real span, several GB each, while they compile.
LARGE = {
    *("span", "span-slower-peers", "capacity", "two-captions", "jvp"),
    *("ampere-span", "prefix-capacity", "xla-span", "streaming", "ampere-streaming", "prefix-cache"),
    "layer",
}
HEADLINES = ("span", "streaming")
