"""Writes the summaries of one device's results, for the README and for docs/performance.md."""

from benchmarks.cases import FAMILIES
from benchmarks.cases.models import NO_VAE
from benchmarks.markdown import frames_a_second, milliseconds, table, text, tflops, without_build, work
from benchmarks.records import FORWARD, TRAINING, Record, failures, fastest, passes, speedup, valid

Cases = dict[str, Record]

# The README shows the first eight of these that have a peer.
_HEADLINES = (
    ("wan-chunk", "generate"),
    ("wan-gradient", TRAINING),
    ("span", FORWARD),
    ("span", TRAINING),
    ("streaming", FORWARD),
    ("selection", FORWARD),
    ("causal", TRAINING),
    ("unmasked", FORWARD),
    ("selection", TRAINING),
    ("prefill", TRAINING),
    ("self-forcing", TRAINING),
)
MOST_ROWS = 8
# Each comparison of these cases has a call of ours, and then the plain call that gives it a scale.
_OPTIONS = ("options", "streaming-8-bit", "rolling-options")
_SHORT_MS = 3


def is_slower(ratio: float) -> bool:
    return round(ratio, 2) < 1


def with_peers(cases: Cases) -> list[tuple[str, Record, float]]:
    """Returns the case's name, the comparison and our speed-up, wherever there is a peer."""
    return [
        (name, comparison, ratio)
        for name, case in cases.items()
        for comparison in passes(case)
        if (ratio := speedup(comparison))
    ]


def headlines(cases: Cases) -> list[tuple[str, Record, float]]:
    found = {(each[0], each[1]["name"]): each for each in with_peers(cases)}
    return [found[key] for key in _HEADLINES if key in found] or list(found.values())


def for_readme(device: str, cases: Cases) -> list[str]:
    rows = []
    for name, comparison, ratio in headlines(cases)[:MOST_ROWS]:
        ours, peer = comparison["contenders"][0], min(valid(comparison, "peer"), key=lambda each: each["ms"])
        time = f"{milliseconds(ours['ms'])} ms"
        if frames := frames_a_second(ours, comparison):
            time += f", {frames} frames/s"
        shape = cases[name]["shape"].removesuffix(f", {NO_VAE}")
        about = [work(cases[name], comparison), shape, time, tflops(ours, comparison), without_build(peer)]
        rows.append([*map(text, about), f"**{ratio:.2f}x**"])
    head = ("Work", "Shape", "Time", "TFLOP/s", "Fastest peer", "Speed-up")
    days = " and ".join(sorted({case["run"]["started"][:10] for case in cases.values()}))
    blocks = [
        f"On one {text(device)} ({days}), in bfloat16. {_about_peers(cases)}",
        table(head, rows, numbers=range(2, 4)),
        " ".join(filter(None, [_h3(cases), _losses(cases), _failures(cases)])),
    ]
    return [block for block in blocks if block]


def for_performance_page(device: str, cases: Cases) -> list[str]:
    blocks = for_readme(device, cases)
    streams, options = [], []
    for name, case in cases.items():
        for comparison in passes(case):
            peer, plain = fastest(comparison, "peer"), fastest(comparison, "yardstick")
            for ours in valid(comparison, "ours"):
                call, time = text(ours["name"]), milliseconds(ours["ms"])
                if frames := frames_a_second(ours, comparison):
                    peak = f"{ours['peak_bytes'] / 2**30:.1f}" if "peak_bytes" in ours else ""
                    ratio = f"{peer['ms'] / ours['ms']:.2f}x" if peer else ""
                    streams.append([text(case["title"]), call, time, frames, peak, ratio])
                elif plain and name in _OPTIONS:
                    options.append([f"`{name}`", call, time, f"{ours['ms'] / plain['ms']:.2f}"])
    if streams:
        head = ("Stream", "Call", "ms", "Frames/s", "Peak, GiB", "Speed-up")
        blocks.append(table(head, streams, numbers=range(2, 6)))
    if options:
        columns = ("Case", "Call", "ms", "Over the plain call's time")
        blocks.append(table(columns, options, numbers=range(2, 4)))
    return blocks


def _about_peers(cases: Cases) -> str:
    names = [each["name"] for case in cases.values() for one in passes(case) for each in one["contenders"]]
    if not any("FA3" in name for name in names):
        words = "FlashAttention-3 was not among the peers, and is faster than they are."
    elif not any("third-party" in name for name in names):
        words = "FA3 is FlashAttention-3."
    else:
        words = "FA3 is FlashAttention-3, in third-party builds"
        if any("faster forward" in name for name in names):
            words += "; with a backward, it is timed as one build's backward plus the faster forward"
        words += "."
    if any(passes(cases[name]) for name in FAMILIES["models"] if name in cases):
        words += " Models have random weights, and their VAE is not timed."
    return words


def _h3(cases: Cases) -> str:
    parts = []
    for name, caches in (("h3-chunk", "16-bit"), ("h3-chunk-8-bit", "8-bit")):
        for comparison in passes(cases.get(name, {})):
            for ours in valid(comparison, "ours"):
                peak = f" and {ours['peak_bytes'] / 2**30:.0f} GiB" if "peak_bytes" in ours else ""
                parts.append(f"{ours['ms'] / 1e3:.2f} s{peak} with {caches} caches")
    return f"A chunk of H3, which has no peer here, takes {', or '.join(parts)}." if parts else ""


def _losses(cases: Cases) -> str:
    """Says where we are slower. Losses of one kind are told together, by the worst of them."""
    compared = with_peers(cases)
    if not compared:
        return "No peer was timed."
    kinds: dict[str, list[float]] = {}
    for name, comparison, ratio in compared:
        if not is_slower(ratio):
            continue
        if name in FAMILIES["backends"]:
            kind = "the fallback backends"
        elif comparison["contenders"][0]["ms"] < _SHORT_MS and name not in FAMILIES["images"]:
            kind = f"some calls of under {_SHORT_MS} ms"
        else:
            kind = f'"{text(work(cases[name], comparison))}"'
        kinds.setdefault(kind, []).append(ratio)
    if not kinds:
        return f"We lose none of the {len(compared)} comparisons with a peer."
    parts = [f"{kind} ({'down to ' * (len(ratios) > 1)}{min(ratios):.2f}x)" for kind, ratios in kinds.items()]
    count = sum(map(len, kinds.values()))
    return f"We lose {count} of {len(compared)} comparisons with the fastest peer: {', '.join(parts)}."


def _failures(cases: Cases) -> str:
    failed = [f"`{text(name)}`" for name, case in cases.items() if failures(case)]
    return f"A contender or the whole case failed in {', '.join(failed)}." if failed else ""
