"""One module for each family of cases. A case is a function of (sizes, whether to time torch peers)."""

from collections.abc import Callable

from benchmarks.cases import layer, patches, prefill, selection, spans, streaming
from benchmarks.harness import Case
from benchmarks.sizes import Sizes

# The most important come first, in case a run is cut short.
CASES: dict[str, Callable[[Sizes, bool], Case]] = {
    "span": spans.real,
    "streaming": streaming.step,
    "prefill": prefill.padded_batch,
    "selection": selection.random_tiles,
    "patches": patches.on_device,
    "patches-cpu": patches.on_cpu,
    "layer": layer.training_step,
    "long-caption": spans.long_caption,
    "two-captions": spans.two_captions,
    "self-forcing": spans.self_forcing,
    "one-chunk": spans.one_chunk,
    "few-heads": spans.few_heads,
    "half-dim": spans.half_dim,
}
