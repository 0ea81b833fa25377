"""The demo."""

import jax.numpy as jnp
import pytest

import rtcwm_jax as rj
from rtcwm_jax import __main__ as demo
from rtcwm_jax.reference.visibility import span_visibility
from tests.helpers.attention import TOY, TOY_SPAN


def test_the_demo_runs_the_real_span():
    seen = span_visibility(demo.HEAD_ROWS, demo.DUV_ROWS, demo.AUDIO_ROWS, demo.CHUNKS)
    assert (len(seen.query_group), seen.pairs()) == (36215, 736_779_775)


def test_the_demo_prints_backend_speed_and_error(capsys):
    assert demo.demonstrate(TOY_SPAN, TOY, heads=1, calls=1)
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    q = jnp.zeros((1, 402, 1, demo.DIM), jnp.bfloat16)
    assert lines["backend"] == rj.backend_for(q, q, q, rj.df_mask(*TOY_SPAN, geometry=TOY))
    assert "TFLOP/s" in lines["speed"]
    assert lines["error"].split()[::2] == ["out", "dq", "dk", "dv"]
    assert lines["check"].startswith("OK")


def test_the_demo_fails_when_the_library_and_the_reference_disagree(capsys, monkeypatch):
    other_rule = span_visibility(*TOY_SPAN, static_sees_first=False, geometry=TOY)
    monkeypatch.setattr(demo, "span_visibility", lambda *_, **__: other_rule)
    assert not demo.demonstrate(TOY_SPAN, TOY, heads=1, calls=1)
    assert "WRONG" in capsys.readouterr().out


def test_the_demo_refuses_no_heads(capsys):
    with pytest.raises(SystemExit, match="2"):
        demo.main(["--heads", "0"])
    assert "--heads must be at least 1, got 0" in capsys.readouterr().err
