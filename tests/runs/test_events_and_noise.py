import jax
import numpy as np
import pytest

import ude
from ude.api.simulate import ensemble
from ude.runs import forward

BALL = """\
model:
  parameters: {g: 10, e: 0.5}
  states: {h: 5, v: 0}
  equations: {h: v, v: -g}
  events:
    bounce: {when: h < 0, set: {v: -e*v}}
    caught: {when: not t < 1.2 and (v <= 0 or h > 9), stop: true}
simulate: {times: [0, 0.5, 1.25, 3]}
solver: {method: tsit5}
"""


def test_an_event_s_condition_rises_through_zero_where_its_test_turns_true(config):
    bounce, caught = ensemble(config(BALL))[0].model.events()
    y = np.array([2.0, -4.0])
    assert bounce.condition(0.0, y, None) == -2 and bounce.direction == "up" and not bounce.stop
    np.testing.assert_array_equal(bounce.reset(0.0, y, None), [2, 2])
    assert [caught.condition(t, y, None) for t in (1.0, 9.0)] == pytest.approx([-0.2, 4])


@pytest.mark.slow
def test_a_ball_bounces_and_is_stopped_at_the_top(config):
    keys = config(BALL)
    run = forward.simulate(*ensemble(keys), keys.keys.solver)
    np.testing.assert_allclose(run.states[0][:, 0], [5, 3.75, 0.9375, 1.25], rtol=1e-6)
    assert run.status[0] == ude.Status.STOPPED


@pytest.mark.slow
def test_a_strict_test_fires_as_its_state_leaves_zero(config):
    text = """
model:
  states: {flag: 0, x: 0, count: 0}
  equations: {flag: 0, x: "max(t - 2, 0)", count: 0}
  events:
    raised: {when: t >= 1, set: {flag: 1}}
    seen: {when: flag > 0, set: {count: count + 1}}
    moved: {when: not x <= 0, set: {count: count + 10}}
simulate: {times: [0, 3]}
"""
    model = ensemble(config(text))[0].model
    sol = ude.solve(model, np.zeros(3), [0, 0.5, 1.5, 3], method="tsit5")
    assert sol.ys[:, 2].tolist() == [0, 0, 1, 11]
    np.testing.assert_allclose(sol.events.ts[:3], [1, 1, 2], rtol=1e-4)


def test_resting_at_equality_and_tests_of_the_time(config):
    text = """
model:
  states: {flag: 0, count: 0}
  equations: {flag: 0, count: 0}
  events:
    raised: {when: t > 0 and t < 0.5 or t == 1 or t == 2, set: {flag: flag + 1}}
    seen: {when: flag >= 1, set: {count: count + 1}}
simulate: {times: [0, 3]}
"""
    sol = ude.solve(ensemble(config(text))[0].model, np.zeros(2), [0, 3], method="tsit5")
    assert sol.ys[-1].tolist() == [3, 1]


COUNTED = {
    "flag >= 1": 1,
    "flag == 2": 1,
    "flag >= 0": 0,
    "h >= 0.3": 1,
    "g >= 0.7": 1,
    "late >= 0 and t > T + 0.2": 1,
    "jumped >= 1": 0,
    "t > T": 1,
    "t >= T": 0,
    "t == T + 1 or t == T + 2": 2,
    "t == T + 1 and flag > 1": 0,
    "t == T + 2 and flag > 1": 1,
    "t != T + 1": 1,
}


@pytest.mark.promise("0-float64")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "precision", "method"),
    [(0, "float64", "tsit5"), (5, "float32", "tsit5"), (-1, "float64", "dopri8")],
)
def test_an_event_fires_each_time_that_its_test_turns_true(config, start, precision, method):
    """Some tests rest at equality for a while, and then go on into where they hold."""
    text = f"""
model:
  parameters: {{T: {start}}}
  states: {{flag: 0, h: 0, v: 1, g: 0, w: 1, late: 0, jumped: 2}}
  equations: {{flag: 0, h: v, v: 0, g: w, w: 0, late: flag > 1, jumped: 1}}
  events:
    raised: {{when: t >= T + 0.5, set: {{flag: 1, jumped: 1}}}}
    again: {{when: t >= T + 1.5, set: {{flag: 2, v: 1}}}}
    halted: {{when: h >= 0.3, set: {{v: 0}}}}
    paused: {{when: g >= 0.7, set: {{w: 0}}}}
    resumed: {{when: w == 0, set: {{w: 2}}}}
simulate: {{times: [0, 1]}}
"""
    watchers = (f"model.events.e{i}={{when: {w}, set: {{v: v}}}}" for i, w in enumerate(COUNTED))
    parts, data = ensemble(config(text, *watchers))
    y0 = parts.initial({}, data.first)[0].astype(precision)
    with jax.enable_x64(precision == "float64"):
        sol = ude.solve(parts.model, y0, [start, start + 3], method=method)
    counts = np.bincount(np.asarray(sol.events.index) + 1, minlength=6 + len(COUNTED))[6:]
    assert dict(zip(COUNTED, counts.tolist(), strict=True)) == COUNTED
    np.testing.assert_allclose(np.asarray(sol.ys)[-1, [1, 3]], [0.3 + 1.5, 0.7 + 2 * 2.3], 1e-5)


@pytest.mark.slow
def test_times_of_equality_have_derivatives_and_are_met_backwards(config):
    text = """
model:
  parameters: {T: 1}
  states: {x: 0, v: 0}
  equations: {x: v, v: 0}
  events:
    twice: {when: t == T or t == 2*T, set: {v: v + 1}}
    once: {when: t == 2.5, set: {x: x + 10}}
simulate: {times: [0, 1]}
"""
    model = ensemble(config(text))[0].model

    def end(at, ts):
        return ude.solve(model, np.zeros(2), ts, {"T": at}, method="tsit5").ys[-1, 0]

    with jax.enable_x64():
        ends = jax.jit(lambda ts: jax.jvp(lambda at: end(at, ts), (1.0,), (1.0,)))
        assert ends(np.array([0.0, 3])) == pytest.approx((10 + 2 + 1, -3))
        assert ends(np.array([3.0, 0])) == pytest.approx((10 - 2 - 1, -3))


@pytest.mark.slow
def test_a_restitution_is_fitted_and_its_run_reopens(config, tmp_path):
    text = BALL.replace("e: 0.5", "e: {guess: 0.6, min: 0.1, max: 1}").replace("    caught", "#")
    table = "t,h\n0,5\n0.5,3.75\n1.25,0.9375\n1.5,1.25\n"
    path = config(text + "data: {path: d.csv}\nfit: {starts: 1}", d=table).document.file
    assert ude.train(path, out=tmp_path / "run").summary["parameters"]["e"] == pytest.approx(0.5)
    assert ude.load(tmp_path / "run").predict(times=[1.75])["h"][0] == pytest.approx(0.9375)


@pytest.mark.slow
def test_a_drift_is_fitted_to_generated_noisy_paths(config):
    keys = config(
        "model: {parameters: {k: {guess: 3}}, states: {x: data}, equations: {x: -k*x}}\n"
        "data:\n  generate:\n    model: {parameters: {k: 1}, states: {x: 2}, noise: {x: 0.2}}\n"
        "    times: {from: 0, to: 2, step: 0.1}\n    trajectories: 100\n"
        "fit: {loss: transitions}\nsolver: {dt: 0.02}"
    )
    summary = ude.train(keys.document.file).summary
    assert summary["parameters"]["k"] == pytest.approx(1, rel=0.05)
    assert summary["noise"]["x"] == pytest.approx(0.2, rel=0.1)


@pytest.mark.slow
def test_noise_gives_the_variance_of_an_ornstein_uhlenbeck_process(config):
    keys = config(
        "model: {states: {x: 0, y: 1}, equations: {x: -x, y: 0}, noise: {x: 0.5}}\n"
        "simulate: {times: [0, 2], trajectories: 4000}\nsolver: {dt: 0.02}"
    )
    ends = np.array(forward.simulate(*ensemble(keys), keys.keys.solver).states)[:, 1]
    assert ends.var(axis=0) == pytest.approx([0.125 * (1 - np.exp(-4)), 0], rel=0.08)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("h < 0", "h", "line 6: the condition of bounce is not a comparison"),
        ("h < 0", "h == 0", "is not a comparison"),
        ("{v: -e*v}", "{e: 0}", '"e" is not a state'),
        (", stop: true", "", "needs `set`, or `stop: true`"),
        ("  events:", "  noise: {h: 1}\n  events:", "solved with a fixed step"),
    ],
)
def test_a_fault_is_named(config, old, new, message):
    with pytest.raises(ude.InputError, match=message):
        ensemble(config(BALL.replace(old, new)))
