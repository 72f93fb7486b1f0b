import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ude

pytestmark = pytest.mark.usefixtures("x64")
KEY = jax.random.key(0)
TS = np.array([0, 0.33, 0.33, 1, 2.0])


def ornstein_uhlenbeck(p, n=20_000, ts=TS, key=KEY, **options):
    rate, level, sigma = p
    return ude.solve_ensemble(
        lambda t, y, _: rate * (level - y),
        np.full(n, 2.0),
        ts,
        noise=lambda t, y, _: sigma,
        key=key,
        dt=0.05,
        **options,
    )


def test_ornstein_uhlenbeck_moments_and_their_gradients_match_the_closed_form():
    def moments(p):
        ys = ornstein_uhlenbeck(p).ys
        return jnp.stack([ys.mean(0), ys.var(0)])

    def exact(p):
        rate, level, sigma = p
        decay = jnp.exp(-rate * TS)
        return jnp.stack([level + (2 - level) * decay, sigma**2 / (2 * rate) * (1 - decay**2)])

    p = jnp.array([1.5, 0.5, 0.8])
    # Four standard errors. Euler's bias in the mean, 0.02, would not pass.
    np.testing.assert_allclose(moments(p)[0], exact(p)[0], atol=4 * np.sqrt(0.22 / 20_000))
    np.testing.assert_allclose(moments(p)[1], exact(p)[1], rtol=4 * np.sqrt(2 / 20_000))
    found, wanted = (jax.grad(lambda p, f=f: f(p)[:, 1].sum())(p) for f in (moments, exact))
    np.testing.assert_allclose(found, wanted, rtol=0.04)


def test_a_path_depends_on_its_key_alone():
    p = (0.0, 0.0, 1.0)  # the Wiener process itself
    many = ornstein_uhlenbeck(p).ys
    keys = jax.vmap(jax.random.fold_in, (None, 0))(KEY, jnp.array([19_999, 7]))
    ragged = np.array([[0, 0.512, 0.513, 1, 2], [0, 1, 2, 2, 2]])
    few = ornstein_uhlenbeck(p, 2, ragged, keys).ys
    np.testing.assert_allclose(few[0, 3:], many[19_999, 3:], rtol=1e-13)
    np.testing.assert_allclose(few[1, 1:3], many[7, 3:], rtol=1e-13)
    # Increments inside one step are still independent, each with the variance of its length.
    inside = ornstein_uhlenbeck(p, ts=np.array([0, 0.01, 0.025, 0.05, 0.08])).ys
    gaps = np.diff(inside) / np.sqrt([0.01, 0.015, 0.025, 0.03])
    np.testing.assert_allclose(np.cov(gaps.T), np.eye(4), atol=0.04)


@pytest.mark.slow
def test_shared_noise_is_ito_and_meets_doses_and_inputs():
    def run(sigma):
        sol = ude.solve(
            lambda t, y, a: {"stock": a[1] * y["stock"], "wiener": jnp.zeros(2)},
            {"stock": 1.0, "wiener": np.zeros(2)},
            [0, 0.5, 1],
            inputs=ude.Input([0, 0.5], [0.4, -0.2]),
            doses=ude.Doses([0.5], {"stock": 0.0, "wiener": np.array([[0, 7.0]])}),
            noise=lambda t, y, _: {
                "stock": jnp.stack([sigma * y["stock"], 0]),
                "wiener": np.eye(2),
            },
            key=KEY,
            dt=1e-5,
            method="euler",
        )
        return sol.ys

    ys, slopes = jax.jvp(run, (0.7,), (1.0,))
    ts, w = np.array([0, 0.5, 1]), ys["wiener"][:, 0]
    exact = np.exp(np.array([0, 0.2, 0.1]) - 0.7**2 / 2 * ts + 0.7 * w)
    np.testing.assert_allclose(ys["stock"], exact, rtol=5e-3)
    np.testing.assert_allclose(slopes["stock"], exact * (w - 0.7 * ts), atol=2e-2)
    assert ys["wiener"][1, 1] < 3.5 < ys["wiener"][2, 1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.promise("diffrax")
def test_the_increments_are_those_of_jax_random(dtype, engine):
    options = {"noise": lambda t, y, _: 1.0, "key": KEY, "dt": 0.25, "engine": engine}
    sol = ude.solve(lambda t, y, _: 0 * y, np.zeros(9, dtype), np.arange(5001) / 4, **options)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.split(KEY)[0], np.arange(5000))
    normal = jax.vmap(lambda key: jax.random.normal(key, (9,), dtype))(keys)
    assert abs(normal).max() > 4  # The tail has a series of its own.
    atol = 1e-4 if dtype == np.float32 else 1e-11
    np.testing.assert_allclose(2 * np.diff(sol.ys, axis=0), normal, atol=atol)


def test_sra1_has_the_law_of_integrated_noise_at_any_step():
    """Heun's method would give the position three quarters of its variance."""
    sol = ude.solve_ensemble(
        lambda t, y, _: jnp.stack([y[1], 0.0]),
        np.zeros((40_000, 2)),
        [0, 0.3, 1, 2],
        noise=lambda t, y, _: np.array([[0.0], [1.0]]),
        key=KEY,
        dt=1.0,
        method="sra1",
    )
    for i, t in enumerate([0.3, 1, 2], 1):
        exact = [[t**3 / 3, t**2 / 2], [t**2 / 2, t]]
        np.testing.assert_allclose(np.cov(sol.ys[:, i].T), exact, rtol=0.03)


@pytest.mark.slow("diffrax")
def test_a_noisy_neuron_fires_at_the_rate_of_its_drift(engine):
    """The time to a threshold is inverse Gaussian. A grid of times raises the threshold by
    0.5826 sigma sqrt(dt) (Siegmund, 1979)."""

    def spikes(drift, n):
        fire = ude.Event(lambda t, y, _: y - 1, lambda t, y, _: 0.0, direction="up")
        options = {"noise": lambda t, y, _: 0.3, "key": KEY, "dt": 1e-3, "engine": engine}
        sol = ude.solve_ensemble(
            lambda t, y, _: drift, np.zeros(n), [0, 3], events=fire, max_events=20, **options
        )
        return sol.events.ts[:, :2]

    gaps = np.diff(np.asarray(spikes(2.0, 2000)), prepend=0)
    np.testing.assert_allclose(gaps.mean(0), (1 + 0.5826 * 0.3 * 1e-3**0.5) / 2, rtol=0.015)
    np.testing.assert_allclose(gaps.var(0), 0.3**2 / 2**3, rtol=0.1)
    slope = float(spikes(2 + 1e-7, 3).sum() - spikes(2 - 1e-7, 3).sum()) / 2e-7
    assert jax.grad(lambda drift: spikes(drift, 3).sum())(2.0) == pytest.approx(slope, 1e-5)


def test_failures_get_a_status():
    assert (ornstein_uhlenbeck((-1e12, 0.0, 1.0)).status == ude.Status.NOT_FINITE).all()
    sol = ornstein_uhlenbeck((1.0, 0.0, 1.0), ts=np.array([0, 1, 2, 1e9, 1e9]))
    assert (sol.status == ude.Status.STEP_LIMIT).all()
    np.testing.assert_array_equal(np.isnan(sol.ys[0]), [0, 0, 0, 1, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": None}, "needs a random key"),
        ({"dt": None}, "and a step size"),
        ({"key": 0}, "jax.random.key"),
        ({"noise": 0.1}, "must be a function"),
        ({"noise": lambda t, y, _: jnp.ones((3, 2))}, r"has shape \(3, 2\)"),
        ({"method": "tsit5"}, "heun, euler"),
        ({"t0": 2, "ts": [1, 0]}, "run forward"),
        ({"method": "sra1"}, "does not depend on the state"),
    ],
)
def test_bad_noise_is_refused(options, message):
    good = {"ts": [0, 1], "noise": lambda t, y, _: y, "key": KEY, "dt": 0.1}
    with pytest.raises(ude.InputError, match=message):
        ude.solve(lambda t, y, _: -y, np.ones(2), **good | options)


def test_a_derivative_with_respect_to_a_time_is_refused():
    with pytest.raises(ude.UdeError, match="no derivative with respect to a time"):
        jax.grad(lambda ts: ornstein_uhlenbeck((1.0, 0.0, 1.0), 2, ts).ys.sum())(TS)


@pytest.mark.promise
def test_a_path_that_fails_spoils_no_gradient():
    def total(k):
        options = {"noise": lambda t, y, _: 0.0, "key": jax.random.key(0), "dt": 0.003}
        y0s = np.array([0.2, np.nan, 1.0])
        sol = ude.solve_ensemble(lambda t, y, _: k * y * y, y0s, [0, 0.5, 2], **options)
        return jnp.nansum(sol.ys)

    assert jax.grad(total)(1.0) == pytest.approx(0.02 / 0.81 + 0.08 / 0.36 + 2, rel=1e-3)
