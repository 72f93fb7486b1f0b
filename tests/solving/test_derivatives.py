import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import ude

pytestmark = pytest.mark.usefixtures("x64")
TS = np.array([0, 0.05, 0.05, 0.21, 0.3])


def flat_loss(model, y0s, ps, **options):
    """A loss of one vector, which holds the weights, initial values and arguments."""
    weights, rest = eqx.partition(model, eqx.is_array)
    flat, unravel = ravel_pytree((weights, y0s, ps))
    mix = np.random.default_rng(1).normal(size=(len(y0s), len(TS), 3))

    def loss(flat):
        weights, y0s, ps = unravel(flat)
        return jnp.sum(
            mix * ude.solve_ensemble(eqx.combine(weights, rest), y0s, TS, ps, **options).ys
        )

    return jax.jit(loss), flat


@pytest.mark.promise(
    "diffrax-11-2-options5", "fused-10-2-options3", "fused-11-2-options2", "fused-4-1-options4"
)
@pytest.mark.parametrize(
    ("engine", "width", "depth", "options"),
    [
        ("fused", 32, 1, {"dt": 0.02}),
        ("fused", 32, 1, {"rtol": 1e-10, "atol": 1e-10}),
        ("fused", 11, 2, {"dt": 0.02}),
        ("fused", 10, 2, {"dt": 0.02, "method": "rodas5p"}),
        ("fused", 4, 1, {"dt": 0.04, "method": "dopri8"}),
        ("diffrax", 11, 2, {"dt": 0.02}),
    ],
)
def test_both_modes_match_finite_differences(engine, width, depth, options, lorenz_ude):
    loss, flat = flat_loss(*lorenz_ude(5, width, depth), engine=engine, **options)
    gradient = jax.grad(loss)(flat)
    for direction in np.random.default_rng(2).normal(size=(3, len(flat))):
        difference = (loss(flat + 1e-6 * direction) - loss(flat - 1e-6 * direction)) / 2e-6
        slope = jax.jvp(loss, (flat,), (jnp.asarray(direction),))[1]
        assert slope == pytest.approx(float(difference), rel=2e-6)
        # With error control, each mode takes its own steps.
        close = 1e-10 if "dt" in options else 1e-8
        assert gradient @ direction == pytest.approx(float(slope), rel=close)


@pytest.mark.slow
def test_the_engines_agree_on_a_network(lorenz_ude, assert_close):
    results = []
    for engine in ("fused", "diffrax"):
        loss, flat = flat_loss(
            *lorenz_ude(21), engine=engine, method="tsit5", rtol=1e-11, atol=1e-11
        )
        results.append(jax.value_and_grad(loss)(flat))
    assert_close(*results, 1e-7)


@pytest.mark.parametrize(("width", "depth"), [(32, 1), (11, 2)])
def test_one_trajectory_alone_agrees_with_its_ensemble(width, depth, lorenz_ude, assert_close):
    model, y0s, ps = lorenz_ude(2, width, depth)

    @eqx.filter_value_and_grad
    def first(point, n):
        model, y0s, ps = point
        return ude.solve_ensemble(model, y0s[:n], TS, ps[:n], dt=0.02).ys[0].sum()

    assert_close(first((model, y0s, ps), 1), first((model, y0s, ps), 2), 1e-11)


@pytest.mark.slow("diffrax")
def test_a_blow_up_leaves_the_others_unchanged(engine):
    def loss(k, y0s):
        sol = ude.solve_ensemble(
            lambda t, y, _: k * y * y, y0s, [0, 0.2, 1], engine=engine, method="tsit5"
        )
        return jnp.sum(sol.ys), sol

    run = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    calm = np.linspace(-1, 0.5, 64)
    others = np.arange(64) != 5
    (_, calm_slopes), calm_sol = run(1.0, calm)
    for wild in (2.0, np.nan, 1e200):
        (d_k, slopes), sol = run(1.0, np.where(others, calm, wild))
        np.testing.assert_array_equal(sol.ok, others)
        np.testing.assert_array_equal(sol.ys[others], calm_sol.ys[others])
        np.testing.assert_array_equal(slopes[others], calm_slopes[others])
        y0, ts = calm[others, None], np.array([0.2, 1])
        # The wild one counts for as long as it lasted.
        early = 0.2 * 4 / 0.6**2 * (wild == 2)
        assert d_k == pytest.approx(early + np.sum(ts * y0**2 / (1 - y0 * ts) ** 2), rel=1e-5)
        assert slopes[5] == pytest.approx(1 + 1 / 0.6**2 if wild == 2 else 1, rel=1e-5)
        assert np.isnan(sol.ys[5, 2])


@pytest.mark.promise("diffrax")
def test_a_rejected_step_does_not_spoil_the_gradient(engine):
    # The state rests, so the steps grow; then they overshoot zero, where the power is NaN.
    def end(k):
        def model(t, y, k):
            return jnp.where(t < 50, 0, -k) * y**1.5

        sol = ude.solve(
            model, 1.0, [0, 150], k, breaks=[50], engine=engine, method="tsit5", atol=1e-12
        )
        return sol.ys[-1]

    np.testing.assert_allclose(jax.value_and_grad(end)(5.0), [1.587276e-5, -6.323810e-6], 1e-5)
    assert jax.jacfwd(end)(5.0) == pytest.approx(-6.323810e-6, rel=1e-5)


@pytest.mark.slow
def test_a_fractional_power_with_no_option_set(engine):
    def end(k):
        return ude.solve(lambda t, y, k: -k * y**1.5, 1.0, [0, 100], k, engine=engine).ys[-1]

    np.testing.assert_allclose(jax.value_and_grad(end)(5.0), [1.587276e-5, -6.323810e-6], 1e-3)


@pytest.mark.parametrize("engine", ["fused", pytest.param("diffrax", marks=pytest.mark.slow)])
def test_a_missing_observation_can_be_masked(engine):
    def sse(k):
        ys, data = (
            ude.solve(lambda t, y, k: -k * y, 2.0, [0, 1, 2], k, engine=engine).ys[1:],
            np.array([1.2, np.nan]),
        )
        return jnp.sum(jnp.where(np.isnan(data), 0, ys - np.nan_to_num(data)) ** 2)

    assert jax.grad(sse)(0.5) == pytest.approx(-0.03168836, rel=1e-4)


def test_derivatives_with_respect_to_the_times():
    def ys(ts):  # y = exp((t^2 - t0^2) / 2)
        return ude.solve(lambda t, y, _: t * y, 1.0, ts, rtol=1e-10).ys

    ts = jnp.array([0.5, 1.0, 1.5])
    expected = jax.jacfwd(lambda ts: jnp.exp((ts**2 - ts[0] ** 2) / 2))(ts)
    np.testing.assert_allclose(jax.jacrev(ys)(ts), expected, atol=1e-7)


def test_a_long_solve_is_undone_from_checkpoints():
    def end(w, **options):
        def model(t, y, args):
            return args[0] * jnp.stack([y[1], -y[0]]) * args[1]

        steady = ude.Input(np.linspace(0, 100, 41), np.ones(41))
        return ude.solve(model, np.array([1.0, 0]), [0, 33, 100], w, inputs=steady, **options).ys

    def loss(w):
        return end(w, dt=1e-3)[:, 0].sum()

    assert jax.grad(loss)(1.0) == pytest.approx(-33 * np.sin(33) - 100 * np.sin(100), rel=1e-9)


@pytest.mark.slow("2")
@pytest.mark.parametrize("members", [2, 9])
def test_mapped_weights_are_one_launch(members, lorenz_ude, assert_close):
    models = [lorenz_ude(1, 8, 2, seed)[0] for seed in range(3)]
    _, y0s, ps = lorenz_ude(members)
    rest = eqx.filter(models[0], eqx.is_array, inverse=True)
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *(eqx.filter(m, eqx.is_array) for m in models))

    def loss(weights):
        def one(y0, p):
            return ude.solve(eqx.combine(weights, rest), y0, TS, p).ys

        return jnp.sum(jax.vmap(one)(y0s, ps) ** 2)

    together = jax.jit(jax.vmap(jax.value_and_grad(loss)))
    assert together.lower(stacked).as_text().count("@ude_fused") == 2
    results = together(stacked)
    for i in range(3):
        alone = jax.value_and_grad(loss)(eqx.filter(models[i], eqx.is_array))
        assert_close(jax.tree.map(lambda x, i=i: x[i], results), alone, 1e-9)


@pytest.mark.slow("fused")
@pytest.mark.parametrize("engine", ["fused", pytest.param("diffrax", marks=pytest.mark.slow)])
def test_jacobians_agree_in_every_order_of_mapping(engine, assert_close):
    matrix = np.random.default_rng(0).normal(size=(4, 4)) / 2
    y0s = np.random.default_rng(1).normal(size=(9, 4))

    def one(matrix, y0):
        return ude.solve(lambda t, y, _: matrix @ y, y0, [0, 1], dt=0.01, engine=engine).ys[-1]

    def many(matrix):
        return jax.vmap(one, (None, 0))(matrix, y0s)

    expected = jax.jacfwd(lambda m: y0s @ jax.scipy.linalg.expm(m).T)(matrix)
    assert_close(jax.jacfwd(many)(matrix), expected, 1e-9)
    assert_close(jax.jacrev(many)(matrix), expected, 1e-9)
    assert_close(jax.vmap(jax.jacrev(one), (None, 0))(matrix, y0s), expected, 1e-9)


@pytest.mark.slow("diffrax")
def test_a_custom_derivative_rule_is_honoured(engine):
    @jax.custom_jvp
    def rounded(x):
        return jnp.round(x)

    rounded.defjvp(lambda primals, tangents: (rounded(*primals), 3 * tangents[0]))

    def end(k):
        return ude.solve(lambda t, y, k: rounded(k), 0.0, [0, 2], k, dt=1, engine=engine).ys[-1]

    np.testing.assert_allclose(jax.jvp(end, (1.2,), (1.0,)), [2, 6], rtol=1e-12)


@pytest.mark.slow
def test_the_diffrax_engine_works_in_chunks(monkeypatch, assert_close):
    from ude.solving.diffrax.engine import DiffraxTier

    monkeypatch.setattr(DiffraxTier, "_chunk_size", lambda *_: 4)
    y0s = np.linspace(1, 2, 11)

    def loss(k, y0s):
        sol = ude.solve_ensemble(lambda t, y, _: -k * y, y0s, [0, 1], dt=0.01, engine="diffrax")
        return jnp.sum(np.arange(11) * sol.ys[:, -1])

    total = np.sum(np.arange(11) * y0s) * np.exp(-1)
    expected = (total, (-total, np.arange(11) * np.exp(-1)))
    assert_close(jax.value_and_grad(loss, (0, 1))(1.0, y0s), expected, 1e-9)
