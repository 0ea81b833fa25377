"""Lists the cases. Each function gets the sizes and whether to time torch peers, and builds one."""

from collections.abc import Callable
from functools import partial

from benchmarks.cases import backends, dense, masks, models, options, patches, selection, spans, streaming
from benchmarks.harness import BenchmarkCase
from benchmarks.sizes import Sizes

# The report shows the cases in this order.
_FAMILIES: dict[str, dict[str, Callable[[Sizes, bool], BenchmarkCase]]] = {
    "models": {
        "wan-chunk": models.wan_chunk,
        "wan-gradient": models.wan_gradient,
        "h3-chunk": models.h3_chunk,
        "h3-chunk-8-bit": partial(models.h3_chunk, quantize=True),
    },
    "main": {
        "span": spans.training,
        "streaming": streaming.step,
        "selection": selection.random_tiles,
        "prefill": masks.prefill,
    },
    "dense": dense.CASES,
    "spans": {
        "span-slower-peers": spans.slower_peers,
        "capacity": spans.capacity,
        "self-forcing": spans.self_forcing,
        "options": options.options,
        "two-captions": spans.two_captions,
        "span-backward": spans.backward_alone,
        "jvp": spans.jvp,
        "rolling-cache": streaming.rolling_cache,
        "rolling-options": streaming.rolling_options,
        "streaming-8-bit": streaming.step_in_8_bits,
    },
    "masks": {
        "neighbourhood": masks.neighbourhood,
        "selection-in-span": selection.within_span,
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
# These get the full number of turns even with --quick.
HEADLINES = ("span", "streaming")
# These hold several GB of the GPU's memory while they wait to be timed.
LARGE = {
    *("span", "span-slower-peers", "capacity", "two-captions", "jvp", "span-backward", "streaming"),
    *("ampere-span", "ampere-streaming", "prefix-capacity", "prefix-cache", "xla-span"),
    *("selection-in-span", "wan-chunk", "wan-gradient", "streaming-8-bit"),
}
# These need so much memory once they are timed that they come last in a batch, and smaller GPUs skip them.
BYTES_NEEDED = {"h3-chunk": 100e9, "h3-chunk-8-bit": 74e9}
# These take half a minute or more to compile. A batch waits for its slowest case, so they share one.
SLOW_TO_COMPILE = {
    "wan-chunk",
    "h3-chunk",
    "h3-chunk-8-bit",
    "span",
    "span-slower-peers",
    "selection",
    "prefill",
    "neighbourhood",
    "documents",
    "selection-in-span",
}
