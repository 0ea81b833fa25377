"""The benchmark's harness, its stored results and its report. No test here depends on a duration."""

import copy
import itertools
import json
import os
import sys
import time
from functools import partial
from multiprocessing import forkserver
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from benchmarks import h3_stream, harness, idle, report, run, workers
from benchmarks.cases import CASES, LARGE, SLOW_TO_COMPILE
from benchmarks.harness import BenchmarkCase, Comparison, Contender, Pace, Program
from benchmarks.layouts import training_span
from benchmarks.markdown import milliseconds
from benchmarks.records import FORMAT, FORWARD, TRAINING, failures, passes
from benchmarks.sizes import REAL, SMALL

# One server of workers for all these tests.
pytestmark = pytest.mark.xdist_group("benchmarks")
on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="here the benchmark itself can run")


@pytest.fixture(autouse=True)
def _idle_gpu(monkeypatch):
    """Other tests may be using it."""
    monkeypatch.setattr(harness, "gpu_watch", lambda: lambda _seconds: True)


@pytest.fixture
def server(monkeypatch):
    """Workers start with this module imported, and on the CPU, as this process may hold the accelerator."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.chdir(Path(__file__).parents[2])
    workers.CONTEXT.set_forkserver_preload([__name__])
    forkserver.ensure_running()


def contender(name, call, role="ours"):
    return Contender(name, role, Program(call), lambda values: {"out": abs(values[0] - 1.0)})


def case_of(*contenders):
    return BenchmarkCase("Title", "shape", [Comparison(FORWARD, contenders)])


def measure(case):
    return harness.measure(case, Pace(turn_seconds=0, turns=4), lambda: None)


def test_everyone_is_checked_before_anyone_is_timed_and_turns_change_order():
    events = []

    def logged(name):
        program = Program(lambda: events.append(name))
        return Contender(name, "ours", program, lambda _: events.append("check") or {"out": 0.0})

    record = measure(case_of(*map(logged, "abc")))
    del events[:3]  # the first calls, which prepare
    assert events[:6] == ["a", "check", "b", "check", "c", "check"]
    assert len({tuple(events[start : start + 3]) for start in range(9, len(events), 3)}) > 1
    for each in record["comparisons"][0]["contenders"]:
        assert each["ms"] == np.median(each["samples_ms"])
        assert len(each["samples_ms"]) == events[9:].count(each["name"]) == 4


def test_a_failing_contender_is_recorded_and_the_rest_go_on():
    twice = iter([1.0, 1.0])
    record = measure(
        case_of(
            contender("raises", lambda: 1 / 0),
            contender("raises while timed", lambda: next(twice)),
            Contender("not installed", "peer", harness.from_peer("no_such_peer", list)[0], None),
            contender("wrong", lambda: 1.1),
            contender("not a number", lambda: float("nan")),
            contender("right", lambda: 1.001),
        )
    )
    causes = [line.split(": ")[1:3] for line in failures(record)]
    assert causes == [
        ["raises", "ZeroDivisionError"],
        ["raises while timed", "StopIteration"],
        ["not installed", "ModuleNotFoundError"],
        ["wrong", "wrong values"],
        ["not a number", "wrong values"],
    ]
    assert record["comparisons"][0]["contenders"][-1]["ms"] >= 0
    json.dumps(record, allow_nan=False)


def sound(_sizes, _peers):
    return case_of(contender("right", lambda: 1.0))


def broken(out, _sizes, _peers):
    raise RuntimeError(f"saved so far: {list(json.loads(out.read_text())['cases'])}")


def crashing(_sizes, _peers):
    os._exit(3)


def crashing_when_timed(_sizes, _peers):
    return case_of(Contender("crashes", "ours", Program(lambda: 1.0), lambda _: os._exit(4)))


def test_a_run_saves_after_each_case_and_outlives_failures_and_crashes(server, tmp_path, monkeypatch):
    out = tmp_path / "new" / "run.json"
    cases = {"first": sound, "crash": crashing, "late": crashing_when_timed, "last": sound}
    cases["broken"] = partial(broken, out)
    monkeypatch.setattr(run, "CASES", cases)
    assert run.main(["--small", "--no-torch", "--workers", "4", "--out", str(out), "--cases", *cases]) == 1
    saved = json.loads(out.read_text())
    assert (saved["format"], saved["versions"]["jax"]) == (FORMAT, jax.__version__)
    assert [failures(case) for case in saved["cases"].values()] == [
        [],
        ["its process ended with status 3"],
        ["its process ended with status 4"],
        [],
        ["RuntimeError: saved so far: ['first', 'crash', 'late', 'last']"],
    ]
    assert saved["cases"]["last"]["comparisons"][0]["contenders"][0]["errors"] == {"out": 0}


def crowded(mark, cause, _sizes, _peers):
    is_first = not mark.exists()
    mark.touch()
    if cause == "busy":
        harness.gpu_watch = lambda: lambda _seconds: not is_first
    elif is_first:
        return case_of(contender("right", lambda: 1.0), contender("peer", out_of_memory, "peer"))
    return case_of(contender("right", lambda: 1.0), contender("peer", lambda: 1.0, "peer"))


def out_of_memory():
    raise RuntimeError("RESOURCE_EXHAUSTED: Failed to allocate request for 9.00GiB")


def test_crowded_cases_get_a_second_pass(server, tmp_path, monkeypatch):
    cases = {cause: partial(crowded, tmp_path / cause, cause) for cause in ("busy", "memory")}
    monkeypatch.setattr(run, "CASES", cases)
    flags = ["--small", "--no-torch", "--workers", "3", "--out", str(tmp_path / "out")]
    assert run.main([*flags, "--cases", *cases]) == 0
    saved = json.loads((tmp_path / "out").read_text())["cases"]
    assert [failures(case) for case in saved.values()] == [[], []]


@pytest.mark.parametrize(
    ("trips", "is_idle", "most_seconds"),
    [
        ([2e-4], True, 0.031),
        ([2e-4] * 100 + [3e-3], True, 0.035),
        ([2.2e-3], False, 0.54),
        ([2e-4] * 10 + [2e-3], False, 0.54),
        ([2.2e-3] * 100 + [2e-4] * 1000, True, 0.28),
    ],
    ids=["idle", "a hiccup", "every trip waits", "half of the time is ours", "a queue that drains"],
)
def test_stalled_round_trips_show_a_busy_gpu(trips, is_idle, most_seconds):
    durations, taken = itertools.cycle(trips), []
    assert idle.falls_idle(lambda: taken.append(next(durations)), 0.5, lambda: sum(taken)) == is_idle
    assert sum(taken) < most_seconds


@pytest.mark.parametrize("answers", [(True, True), (False, True), (True, False)])
def test_a_case_fails_unless_the_gpu_is_idle_before_and_after(monkeypatch, answers):
    looks = iter(answers)
    monkeypatch.setattr(harness, "gpu_watch", lambda: lambda _seconds: next(looks))
    record = measure(case_of(contender("right", lambda: 1.0)))
    assert failures(record) == ([] if all(answers) else [harness.DISTURBED])
    assert len(passes(record)) == all(answers) and len(record["comparisons"]) == 1


def hanging(is_timed, wait_for_the_machine):
    if is_timed:
        wait_for_the_machine()
    time.sleep(1000)


def logging(path, name, seconds, wait_for_the_machine):
    def log(event):
        time.sleep(seconds)
        with path.open("a") as file:
            print(name, event, file=file)

    log("compiled")
    wait_for_the_machine()
    log("starts")
    log("ends")
    return {"name": name}


def test_hung_workers_are_killed_and_the_others_go_on(server, tmp_path):
    jobs = {"compiling": partial(hanging, False), "timed": partial(hanging, True)}
    jobs["sound"] = partial(logging, tmp_path / "log", "sound", 0)
    list(workers.run_batch({"": jobs["sound"]}, 100))  # The server's imports must not use up the patience.
    hung = {"failure": "no answer in 2 s"}
    assert dict(workers.run_batch(jobs, 2)) == {"compiling": hung, "timed": hung, "sound": {"name": "sound"}}


def test_workers_are_timed_one_at_a_time_after_all_have_compiled(server, tmp_path):
    jobs = {name: partial(logging, tmp_path / "log", name, wait) for name, wait in [("a", 0.05), ("b", 0.3)]}
    assert list(workers.run_batch(jobs, 100)) == [("a", {"name": "a"}), ("b", {"name": "b"})]
    events = (tmp_path / "log").read_text().splitlines()
    assert events[2:] == ["a starts", "a ends", "b starts", "b ends"]


@pytest.mark.parametrize("size", [1, 4, 14])
def test_batches_hold_each_case_once_and_few_large_ones(size):
    batches = list(run.batches([*CASES, "span"], size))
    assert sorted(itertools.chain(*batches)) == sorted(CASES)
    assert all(len(batch) <= size and len(LARGE & {*batch}) <= max(1, size // 3) for batch in batches)
    assert set(CASES) >= LARGE | SLOW_TO_COMPILE
    assert size < 14 or set(batches[0]) >= SLOW_TO_COMPILE


@on_a_cpu
def test_a_real_case_runs_at_toy_sizes():
    record = measure(CASES["short-causal"](SMALL, False))
    forward, training = record["comparisons"]
    assert training["flops"] == 3.5 * forward["flops"]
    assert list(training["contenders"][0]["errors"]) == ["out", "dq", "dk", "dv"]


@on_a_cpu
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "streaming",
        "window",
        "rolling-cache",
        "span-backward",
        "options",
        "h3-chunk",
        "jvp",
        "overflow",
        "patches-cpu",
    ],
)
def test_further_cases_run_at_toy_sizes(name):
    assert failures(measure(CASES[name](SMALL, False))) == []


@on_a_cpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["wan-chunk", "wan-gradient"])
def test_wan_agrees_with_its_torch_peer(name):
    torch = pytest.importorskip("torch", reason="torch is optional")
    with torch.compiler.set_stance("force_eager"):
        record = measure(CASES[name](SMALL, True))
    ours, *_, peer = record["comparisons"][0]["contenders"]
    assert failures(record) == [] and peer["errors"] and ours["peak_bytes"] > ours["temporary_bytes"]


@on_a_cpu
@pytest.mark.slow
def test_the_h3_stream_goes_past_its_first_slide_and_stops_at_a_nan(monkeypatch, capsys):
    h3_stream.main(["--small", "--quantize"])
    header, *chunks = capsys.readouterr().out.splitlines()
    assert "quantize=True" in header
    assert [line.partition(":")[0] for line in chunks] == [f"chunk {n}" for n in range(1, 10)]
    inputs = h3_stream.h3_inputs(SMALL, True)
    monkeypatch.setattr(h3_stream, "h3_inputs", lambda *_: inputs._replace(proxy=inputs.proxy * np.nan))
    with pytest.raises(SystemExit, match="chunk 1 is not finite"):
        h3_stream.main(["--small", "--quantize"])


def test_a_case_that_does_not_fit_is_left_out(monkeypatch, tmp_path, capsys):
    described = made_up_run() | {"platform": "gpu", "workers": 1, "idle_at_start": True, "cases": {}}
    started = []

    def run_batch(jobs, _patience):
        started.extend(jobs)
        return [("", described | {"memory_bytes": 76e9})] if "" in jobs else []

    monkeypatch.setattr(workers, "run_batch", run_batch)
    assert run.main(["--no-torch", "--out", str(tmp_path / "out"), "--cases", "models"]) == 0
    assert started == ["", "wan-chunk", "h3-chunk-8-bit", "wan-gradient"]
    assert "h3-chunk is left out: it needs 100 GB" in capsys.readouterr().out


def test_real_sizes_are_refused_on_a_cpu(server, capsys):
    with pytest.raises(SystemExit, match="2"):
        run.main(["--no-torch"])
    assert "use --small" in capsys.readouterr().err


def test_every_run_of_a_span_sees_a_prefix_of_a_key_order():
    span = training_span(REAL)
    prefixes = [set(order[: count + 1]) for order in span.orders for count in range(len(order))]
    assert all(set(np.flatnonzero(seen)) in prefixes for seen in span.allows)


def test_the_flex_peer_has_exact_tiles_and_the_rule():
    torch = pytest.importorskip("torch", reason="torch is optional")
    from benchmarks.peers import flex

    mask = flex.span_mask(training_span(REAL))
    assert (mask.full_kv_num_blocks.sum(), mask.kv_num_blocks.sum()) == (44365, 1040)
    span = training_span(SMALL)
    row = torch.arange(span.rows, device=flex.DEVICE)
    allowed = flex.span_mask(span).mask_mod(0, 0, row[:, None], row)
    np.testing.assert_array_equal(allowed.cpu(), span.allows.repeat(span.lengths, 0).repeat(span.lengths, 1))


@pytest.mark.parametrize(("gain", "chosen"), [(0.3, 5), (0.01, 0)])
def test_flash3_gets_its_fastest_splits_when_its_values_are_checked(monkeypatch, gain, chosen):
    torch = pytest.importorskip("torch", reason="torch is optional")
    from benchmarks.peers import libraries, torch_programs

    def flash_attn_func(*_, num_splits, **__):
        return torch.tensor([num_splits], dtype=torch.int32, device=torch_programs.DEVICE)

    monkeypatch.setitem(sys.modules, "made_up_flash3", SimpleNamespace(flash_attn_func=flash_attn_func))
    monkeypatch.setattr(torch_programs, "_device_time", lambda call: 1 - gain * (call().item() == 5))
    monkeypatch.setattr(torch_programs, "_CHOSEN", {})
    frame = [SimpleNamespace(shape=(1, rows, 12, 128)) for rows in (1560, 32760, 32760)]
    attend = libraries._in_torch("made_up_flash3", "").attend
    program = torch_programs.TorchProgram(attend, frame)
    assert [program.call()[0].item(), program.values()[0].item(), program.call()[0].item()] == [
        0,
        chosen,
        chosen,
    ]


def made_up_run():
    def comparison(name, density=None):
        contenders = [
            {"name": "us", "role": "ours", "ms": 2.0},
            {"name": "slow | peer", "role": "peer", "ms": 8.0},
            {"name": "fast peer", "role": "peer", "ms": 3.0},
            {"name": "limit", "role": "yardstick", "ms": 1.0},
        ]
        return {"name": name, "flops": 1e12, "density": density, "contenders": contenders}

    cases = {
        "span": [comparison(FORWARD), comparison(TRAINING)],
        "selection": [comparison(FORWARD, 0.3), comparison("5% of tiles", 0.05)],
    }
    return {
        "format": FORMAT,
        "started": "2026-01-01T00:00:00+00:00",
        "small": False,
        "device": "Card $1$",
        "cpu_cores": 2,
        "versions": {"jax": "1"},
        "cases": {
            name: {"title": name, "shape": "rows", "comparisons": each} for name, each in cases.items()
        },
    }


def write_report(folder, *runs, pages=("results.md", "performance.md")):
    """Returns the first of the pages, which has the full tables."""
    for name in (*pages, "README.md"):
        (folder / name).write_text(f"before\n{report.START}\nstale\n{report.END}\nafter\n")
    paths = [folder / f"{index}.json" for index in range(len(runs))]
    for path, each in zip(paths, runs, strict=True):
        path.write_text(json.dumps(each))
    report.main([*map(str, paths), "--docs", str(folder), "--readme", str(folder / "README.md")])
    return (folder / pages[0]).read_text()


@pytest.fixture
def _no_charts(monkeypatch):
    """Drawing is most of a report's time."""
    monkeypatch.setattr(report.charts, "draw", lambda *_: {})


without_charts = pytest.mark.usefixtures("_no_charts")


def test_a_result_of_version_0_1_opens_whole_in_an_older_docs_folder(tmp_path):
    stored = json.loads((Path(__file__).parents[1] / "release_0_1" / "benchmark.json").read_text())
    page = write_report(tmp_path, stored, pages=["performance.md"])
    sections = page.partition("\n### ")[2].split("\n| **")[1:]
    assert len(sections) == len(stored["cases"]) == 13
    for case in stored["cases"].values():
        (section,) = (each for each in sections if each.startswith(case["title"] + "**"))
        for each in (each for comparison in case["comparisons"] for each in comparison["contenders"]):
            before = "|" if each["role"] == "ours" else each["name"]
            assert f"{before} {milliseconds(each['ms'])}" in section
    readme = (tmp_path / "README.md").read_text()
    assert "| 33.7 ms | 627 | torch cuDNN prefix calls | **1.21x** |" in readme
    assert 'We lose 1 of 22 comparisons with the fastest peer: "Patches on the CPU" (0.37x).' in readme
    assert "FlashAttention-3 was not among the peers" in readme
    assert "### No longer run" in page and not (tmp_path / "results.md").exists()


@without_charts
def test_the_readme_has_eight_rows_from_the_newest_device_and_tells_every_loss(tmp_path):
    old = made_up_run()
    old["cases"] = {name: copy.deepcopy(old["cases"]["span"]) | {"title": name} for name in CASES}
    new = copy.deepcopy(old) | {"started": "2026-01-02T00:00:00+00:00", "device": "New card"}
    del new["cases"]["wan-gradient"]
    for name, ms in [("one-row", 2.5), ("few-rows", 2.9), ("xla-span", 20), ("overflow", 4)]:
        new["cases"][name]["comparisons"][0]["contenders"][0]["ms"] = ms
        new["cases"][name]["comparisons"][0]["contenders"][2]["ms"] = 2
    assert "## Card" in write_report(tmp_path, new, old)
    readme = (tmp_path / "README.md").read_text()
    assert "On one New card" in readme and readme.count("| fast peer |") == 8
    assert "| span, with backward | rows | 2.00 ms | 500 | fast peer | **1.50x** |" in readme
    assert (
        f"We lose 4 of {2 * len(new['cases'])} comparisons with the fastest peer: some calls of under 3 ms "
        '(down to 0.69x), the fallback backends (0.10x), "overflow" (0.50x).'
    ) in readme


@without_charts
def test_flash3_gets_its_faster_forward_with_its_backward(tmp_path):
    stored = made_up_run()
    forward, training = (each["contenders"] for each in stored["cases"]["span"]["comparisons"])
    forward[1:3] = [{"name": f"FA3 ({x})", "role": "peer", "ms": ms} for x, ms in [("a", 3), ("b", 4)]]
    training[1:3] = [{"name": "FA3 (b)", "role": "peer", "ms": 10}]
    assert "FA3 (with the faster forward) 9.00 |" in write_report(tmp_path, stored)
    assert "| FA3 | **4.50x** |" in (tmp_path / "README.md").read_text()


@without_charts
def test_the_summaries_have_frames_a_second_peak_memory_and_the_cost_of_options(tmp_path):
    stored = made_up_run()
    stored["cases"]["options"] = stored["cases"].pop("span")
    case = stored["cases"]["wan-chunk"] = stored["cases"]["h3-chunk"] = stored["cases"].pop("selection")
    case["comparisons"][0] |= {"name": "generate", "frames": 12, "density": None}
    case["comparisons"][0]["contenders"][0] |= {"peak_bytes": 9 * 2**30, "ms": 1500}
    assert "| generate, us | 1500.0 | 8.0 | 1 | **0.00x** | 9.0 |" in write_report(tmp_path, stored)
    readme, page = ((tmp_path / name).read_text() for name in ("README.md", "performance.md"))
    assert "1500.0 ms, 8.0 frames/s" in readme and "VAE is not timed" in readme
    assert "takes 1.50 s and 9 GiB with 16-bit caches." in readme
    assert "| us | 1500.0 | 8.0 | 9.0 | 0.00x |" in page and "| `options` | us | 2.00 | 2.00 |" in page


def test_the_report_takes_each_case_whole_from_its_newest_run(tmp_path):
    old = made_up_run()
    new = copy.deepcopy(old) | {"started": "2026-01-02T00:00:00+00:00"}
    del new["cases"]["selection"]
    forward, training = new["cases"]["span"]["comparisons"]
    forward["contenders"][0]["ms"] = 1.25
    training["contenders"][2]["failure"] = "wrong values"
    text = write_report(tmp_path, new, old)
    runs, span, selection = text.split("\n| **")
    assert "| forward, us | 1.25 | 800 | **2.40x** |" in span
    assert "| forward with backward, us | 2.00 | 500 | **4.00x** |" in span
    assert "fast peer failed" in span
    assert "jax 1: `selection`\n- 2026-01-02 00:00 UTC" in runs
    assert r"| slow \| peer 8.00;" in span
    assert "| forward, us | 2.00 | 500 | **1.50x** |" in selection
    assert "limit 1.00 (0.80x) |" in span
    readme = (tmp_path / "README.md").read_text()
    assert "failed in `span`" in readme and "(images/speed.png)" in readme
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text
    for name in ("speed", "speedups", "density"):
        assert f"(images/{name}.png)" in (tmp_path / "performance.md").read_text()
        assert (tmp_path / "images" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_the_readme_names_every_failure_and_no_disturbed_time_is_shown(tmp_path):
    stored = made_up_run()
    wrong = stored["cases"]["window"] = copy.deepcopy(stored["cases"].pop("selection")) | {"title": "window"}
    wrong["comparisons"][0]["contenders"][0]["failure"] = "wrong values"
    stored["cases"]["span"]["failure"] = harness.DISTURBED
    page = write_report(tmp_path, stored)
    readme = (tmp_path / "README.md").read_text()
    assert "failed in `span`, `window`." in readme and "speed.png" not in readme
    assert "this case failed" in page and "2.00" not in page.split("### ")[1] + readme


@pytest.mark.parametrize("content", [made_up_run() | {"format": FORMAT + 1}, [], {"format": FORMAT}])
def test_the_report_refuses_other_formats_and_leaves_the_page(tmp_path, capsys, content):
    with pytest.raises(SystemExit, match="2"):
        write_report(tmp_path, content)
    assert f"0.json must be a benchmark result of format {FORMAT}" in capsys.readouterr().err
    assert "stale" in (tmp_path / "performance.md").read_text()
