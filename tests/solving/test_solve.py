import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ude

pytestmark = pytest.mark.usefixtures("x64")


def decay(t, y, k):
    return -k * y


def test_repeated_and_falling_times(engine):
    ts = np.array([[1.0, 1, 1, 1], [0, 1, 1, 2], [2, 1, 0, 0]])
    sol = ude.solve_ensemble(decay, np.full(3, 2), ts, np.full(3, 0.5), engine=engine)
    np.testing.assert_allclose(sol.ys, 2 * np.exp(-0.5 * (ts - ts[:, :1])), rtol=1e-6)
    assert sol.ok.all()
    assert (sol.engine, sol.method) == (engine, "tsit5")
    assert sol.steps[0] == 0 < sol.steps[1]


def test_one_trajectory_has_a_readable_status():
    sol = ude.solve(decay, 2, [1, 2], 0.5, t0=0)
    assert sol.status is ude.Status.OK
    assert sol.engine == "fused"
    np.testing.assert_allclose(sol.ys, 2 * np.exp([-0.5, -1]), rtol=1e-6)


def test_a_state_below_the_usual_absolute_tolerance(engine):
    def end(k):
        return ude.solve(decay, 1e-9, [0, 10], k, engine=engine, method="tsit5").ys[-1]

    np.testing.assert_allclose(jax.value_and_grad(end)(1.0), [4.539993e-14, -4.539993e-13], 1e-3)


def test_a_late_start_in_float32(engine):
    sol = ude.solve(decay, np.float32(1), 1.7e9 + np.array([0, 60]), 0.02, engine=engine)
    assert sol.ys.dtype == np.float32
    assert sol.ts[1] - sol.ts[0] == 60
    np.testing.assert_allclose(sol.ys[-1], 0.3011942, rtol=1e-4)


def test_pytree_states_keep_their_structure(engine):
    def model(t, y, args):
        return {"x": y["v"], "v": -(args["w"] ** 2) * y["x"], "clock": (1.0,)}

    y0 = {"x": jnp.ones((2, 2)), "v": jnp.zeros((2, 2)), "clock": (0,)}
    ts = np.linspace(0, 2, 5)
    sol = ude.solve(model, y0, ts, {"w": 3.0, "name": "spring"}, engine=engine)
    assert sol.ys["x"].shape == (5, 2, 2)
    np.testing.assert_allclose(sol.ys["x"][:, 1, 0], np.cos(3 * ts), atol=1e-5)
    np.testing.assert_allclose(sol.ys["clock"][0], ts, atol=1e-12)


def test_complex_states_run_on_diffrax():
    with pytest.warns(ude.UdeWarning, match="complex"):
        sol = ude.solve(lambda t, y, _: 1j * y, 1 + 0j, [0, np.pi / 2])
    np.testing.assert_allclose(sol.ys[-1], 1j, atol=1e-5)


def test_an_explicit_solver_of_diffrax_is_fused():
    sol = ude.solve(decay, 1.0, [0, 1], 1.0, method=diffrax.Euler(), dt=0.1)
    assert (sol.engine, sol.method, sol.steps) == ("fused", "euler", 10)
    np.testing.assert_allclose(sol.ys[-1], 0.9**10, rtol=1e-12)


def test_a_changed_global_is_seen(engine):
    rates = [1.0]

    def model(t, y, _):
        return -rates[0] * y

    for rates[0] in (1.0, 2.0):
        sol = ude.solve(model, 1.0, [0, 1], engine=engine)
        np.testing.assert_allclose(sol.ys[-1], np.exp(-rates[0]), rtol=1e-5)


def test_each_way_to_fail_has_its_status(engine):
    def model(t, y, p):
        return p[0] * y * y + jnp.sqrt(p[1] - t) * jnp.cos(p[2] * t)

    ps = np.array([[0, 9, 1], [1, 9, 0], [0, 1.5, 1], [0, 9, 1e4], [0, -1, 1]], float)
    sol = ude.solve_ensemble(
        model, np.ones(5), [0, 0.01, 2], ps, engine=engine, max_steps=3000, method="tsit5"
    )
    expected = ["ok", "step too small", "not finite", "step limit", "not finite"]
    assert [str(ude.Status(int(code))) for code in sol.status] == expected
    assert np.isfinite(sol.ys[:4, :2]).all()
    assert np.isnan(sol.ys[1:, 2]).all()
    np.testing.assert_array_equal(sol.ok, [True, False, False, False, False])


def test_bad_times_under_jit_fail_the_trajectory():
    solve = jax.jit(lambda ts: ude.solve_ensemble(decay, jnp.ones(2), ts, jnp.ones(2)))
    sol = solve(jnp.array([[0.0, 2, 1], [0, 1, 2]]))
    np.testing.assert_array_equal(sol.status, [ude.Status.BAD_TIMES, ude.Status.OK])
    assert np.isnan(sol.ys[0]).all()


@pytest.mark.parametrize("n", [0, 2, 7, 37])
def test_a_trajectory_does_not_depend_on_its_ensemble(n, lorenz_ude):
    model, y0s, ps = lorenz_ude(64)
    whole = ude.solve_ensemble(model, y0s, [0, 0.3, 1], ps)
    part = ude.solve_ensemble(model, y0s[::-1][:n], [0, 0.3, 1], ps[::-1][:n])
    np.testing.assert_array_equal(part.ys, whole.ys[::-1][:n])


def test_float32_state_with_float64_weights(lorenz_ude):
    model, y0s, ps = lorenz_ude(4)
    assert model.net.layers[0].weight.dtype == np.float64

    def loss(model, y0s):
        return ude.solve_ensemble(model, y0s, [0, 0.2], ps).ys.sum()

    low, high = (eqx.filter_grad(loss)(model, y0s.astype(t)) for t in ("float32", "float64"))
    np.testing.assert_allclose(low.net.layers[1].bias, high.net.layers[1].bias, rtol=5e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ts": [0, 2, 1]}, r"change direction at ts\[2\] = 1"),
        ({"ts": [0, np.nan]}, r"ts\[1\] is nan"),
        ({"ts": []}, "ts is empty"),
        ({"ts": [[0, 1]]}, r"ts has shape \(1, 2\)"),
        ({"t0": 0.5}, "change direction"),
        ({"model": lambda t, y, _: y[:2]}, r"shape \(2,\) where \(3,\) is expected"),
        ({"model": lambda t, y, _: list(y)[:2]}, r"shape \(2,\) where \(3,\) is expected"),
        ({"model": lambda t, y, _: {"a": y}}, "structure|numbers"),
        ({"method": "tsit"}, 'Did you mean "tsit5"'),
        ({"method": diffrax.Euler()}, "no error estimate"),
        ({"engine": "fast"}, "auto, fused, diffrax"),
        ({"rtol": -1}, "rtol must be"),
        ({"atol": np.ones(2)}, "atol has shape"),
        ({"dt": 0}, "dt must be above zero"),
        ({"max_steps": 0}, "max_steps must be"),
        ({"y0": "one"}, "y0 must hold numbers"),
        ({"doses": ude.Doses([-1.0], np.ones((1, 3)))}, "before the start"),
        ({"inputs": ude.Input([0, 1], [1])}, "2 times and 1 values"),
        ({"inputs": np.ones(2)}, "ude.Input"),
    ],
)
def test_bad_input_is_named(change, message):
    given = {"model": decay, "y0": np.ones(3), "ts": [0, 1], "args": 1.0} | change
    with pytest.raises(ude.InputError, match=message):
        ude.solve(**given)


def test_ensemble_arguments_need_a_leading_axis():
    with pytest.raises(ude.InputError, match=r"args\['k'\] has shape \(\).*length 4"):
        ude.solve_ensemble(decay, np.ones(4), [0, 1], {"k": 1.0})
