"""The benchmark's harness, its stored results and its report. No test here depends on a duration."""

import copy
import itertools
import json

import jax
import numpy as np
import pytest

from benchmarks import report, run
from benchmarks.harness import Case, Comparison, Contender, Program, measure
from benchmarks.layouts import training_span
from benchmarks.records import FORMAT, FORWARD, TRAINING, failures
from benchmarks.sizes import REAL, SMALL


def contender(name, call, role="ours"):
    return Contender(name, role, Program(call), lambda values: {"out": abs(values[0] - 1.0)})


def case_of(*contenders):
    return Case("Title", "shape", [Comparison(FORWARD, contenders, rounds=4)])


def test_everyone_is_checked_before_anyone_is_timed_and_turns_change_order():
    events = []

    def logged(name):
        program = Program(lambda: events.append(name))
        return Contender(name, "peer", program, lambda _: events.append("check") or {"out": 0.0})

    record = measure(case_of(*map(logged, "abc")))
    assert events[:6] == ["a", "check", "b", "check", "c", "check"]
    assert len(set(itertools.pairwise(events[6:]))) > 6
    for each in record["comparisons"][0]["contenders"]:
        assert each["ms"] == np.median(each["samples_ms"])
        assert len(each["samples_ms"]) == events[6:].count(each["name"]) >= 4


def test_a_failing_contender_is_recorded_and_the_rest_go_on():
    once = iter([1.0])
    record = measure(
        case_of(
            contender("raises", lambda: 1 / 0),
            contender("raises while timed", lambda: next(once)),
            contender("wrong", lambda: 1.1),
            contender("not a number", lambda: float("nan")),
            contender("right", lambda: 1.001),
        )
    )
    causes = [line.split(": ")[1:3] for line in failures(record)]
    assert causes == [
        ["raises", "ZeroDivisionError"],
        ["raises while timed", "StopIteration"],
        ["wrong", "wrong values"],
        ["not a number", "wrong values"],
    ]
    assert record["comparisons"][0]["contenders"][-1]["ms"] >= 0
    json.dumps(record, allow_nan=False)


def test_a_run_saves_after_each_case_and_outlives_a_failing_one(tmp_path, monkeypatch):
    out = tmp_path / "new" / "run.json"

    def broken(_sizes, _peers):
        raise RuntimeError(f"saved so far: {list(json.loads(out.read_text())['cases'])}")

    def sound(_sizes, _peers):
        return case_of(contender("right", lambda: 1.0))

    monkeypatch.setattr(run, "CASES", {"first": sound, "broken": broken, "last": sound})
    assert run.main(["--small", "--no-torch", "--out", str(out)]) == 1
    saved = json.loads(out.read_text())
    assert (saved["format"], saved["versions"]["jax"]) == (FORMAT, jax.__version__)
    assert [failures(case) for case in saved["cases"].values()] == [
        [],
        ["RuntimeError: saved so far: ['first']"],
        [],
    ]


def test_real_cases_run_at_toy_sizes(tmp_path):
    out = tmp_path / "run.json"
    assert run.main(["--small", "--no-torch", "--cases", "one-chunk", "patches-cpu", "--out", str(out)]) == 0
    forward, training = json.loads(out.read_text())["cases"]["one-chunk"]["comparisons"]
    assert training["flops"] == 3.5 * forward["flops"]
    assert list(training["contenders"][0]["errors"]) == ["out", "dq", "dk", "dv"]


def test_real_sizes_are_refused_on_a_cpu(monkeypatch, capsys):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with pytest.raises(SystemExit, match="2"):
        run.main([])
    assert "use --small" in capsys.readouterr().err


@pytest.mark.parametrize("n_chunks", [1, 6])
def test_every_run_of_a_span_sees_a_prefix_of_a_key_order(n_chunks):
    span = training_span(REAL, n_chunks=n_chunks)
    prefixes = [set(order[: count + 1]) for order in span.orders for count in range(len(order))]
    assert all(set(np.flatnonzero(seen)) in prefixes for seen in span.allows)


def test_the_flex_peer_has_exact_tiles_and_the_rule():
    torch = pytest.importorskip("torch", reason="torch is optional")
    from benchmarks import flex_peer

    mask = flex_peer.span_mask(training_span(REAL))
    assert (mask.full_kv_num_blocks.sum(), mask.kv_num_blocks.sum()) == (44365, 1040)
    span = training_span(SMALL)
    row = torch.arange(span.rows, device=flex_peer.DEVICE)
    allowed = flex_peer.span_mask(span).mask_mod(0, 0, row[:, None], row)
    np.testing.assert_array_equal(allowed.cpu(), span.allows.repeat(span.lengths, 0).repeat(span.lengths, 1))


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


def write_report(folder, *runs):
    page = folder / "performance.md"
    page.write_text(f"before\n{report.START}\nstale\n{report.END}\nafter\n")
    paths = [folder / f"{index}.json" for index in range(len(runs))]
    for path, each in zip(paths, runs, strict=True):
        path.write_text(json.dumps(each))
    report.main([*map(str, paths), "--docs", str(folder)])
    return page.read_text()


def test_the_report_takes_each_case_whole_from_its_newest_run(tmp_path):
    old = made_up_run()
    new = copy.deepcopy(old) | {"started": "2026-01-02T00:00:00+00:00"}
    del new["cases"]["selection"]
    forward, training = new["cases"]["span"]["comparisons"]
    forward["contenders"][0]["ms"] = 1.25
    training["contenders"][2]["failure"] = "wrong values"
    text = write_report(tmp_path, new, old)
    span, selection = text.split("### ")[1:]
    assert "| forward | us | 1.25 | 800 | **2.40x** |" in span
    assert "| forward with backward | us | 2.00 | 500 |  |" in span, "a failed peer leaves no speed-up"
    assert "| fast peer | failed |" in span
    assert r"| slow \| peer | 8.00 | 125 |" in span
    assert "| forward | us | 2.00 | 500 | **1.50x** |" in selection
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text
    for name in ("speed", "speedups", "density"):
        assert f"(images/{name}.png)" in text
        assert (tmp_path / "images" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("content", [made_up_run() | {"format": FORMAT + 1}, []])
def test_the_report_refuses_other_formats_and_leaves_the_page(tmp_path, capsys, content):
    with pytest.raises(SystemExit, match="2"):
        write_report(tmp_path, content)
    assert f"0.json must be a benchmark result of format {FORMAT}" in capsys.readouterr().err
    assert "stale" in (tmp_path / "performance.md").read_text()
