"""Partial differential equations, by the method of lines."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ude

pytestmark = pytest.mark.usefixtures("x64")


def test_a_learnable_stencil_is_fused_and_matches_the_heat_equation():
    n, end = 24, 0.5
    wave = np.sin(2 * np.pi * np.arange(n) / n)
    layer = eqx.nn.Conv1d(
        1, 1, 3, padding=1, padding_mode="CIRCULAR", use_bias=False, key=jax.random.key(0)
    )

    def amplitude(stencil):
        conv = eqx.tree_at(lambda c: c.weight, layer, stencil[None, None])
        sol = ude.solve(lambda t, u, _: conv(u[None])[0], wave, [0, end], engine="fused", rtol=1e-9)
        return sol.ys[-1] @ wave / (wave @ wave)

    def exact(stencil):
        return jnp.exp(end * stencil @ np.exp(2j * np.pi / n * np.arange(-1, 2))).real

    stencil = jnp.array([3.0, -7, 4])
    for found, wanted in zip(
        *(jax.value_and_grad(f)(stencil) for f in (amplitude, exact)), strict=True
    ):
        np.testing.assert_allclose(found, wanted, rtol=1e-6)


@pytest.mark.slow
def test_every_option_of_a_convolution_is_fused(assert_close):
    rng = np.random.default_rng(0)
    y0, filters = rng.normal(size=(2, 3, 3, 4)), rng.normal(size=(2, 2, 2, 4))

    def convolve(image, filters):
        options = ((2, 1), ((1, 2), (-1, 1)), (1, 2), (2, 1), ("NHWC", "HWIO", "NCWH"), 2)
        return jax.lax.conv_general_dilated(image, filters, *options)

    def integrate(image, filters):
        def model(t, y, _):
            return 0.0, convolve(y[0], filters)

        start = (image, jnp.zeros_like(expected))
        return ude.solve(model, start, [0, 1], dt=1, engine="fused").ys[1][-1]

    expected, pull = jax.vjp(convolve, y0, filters)
    actual, pull_through = jax.vjp(integrate, y0, filters)
    mix = rng.normal(size=expected.shape)
    assert_close((actual, pull_through(mix)), (expected, pull(mix)), 1e-12)


@pytest.mark.slow
def test_a_large_field_says_why_it_is_not_fused_and_stays_explicit():
    n = 48
    wave = np.outer(*[np.sin(2 * np.pi * np.arange(n) / n)] * 2)

    def heat(t, u, _):
        return 1e3 * sum(jnp.roll(u, 1, axis) - 2 * u + jnp.roll(u, -1, axis) for axis in (0, 1))

    with pytest.warns(ude.UdeWarning, match="the state has 2304 numbers"):
        sol = ude.solve(heat, wave, [0, 0.1, 1], atol=1e-8)
    assert sol.method == "tsit5"
    decay = np.exp(-4e3 * (1 - np.cos(2 * np.pi / n)) * sol.ts)
    np.testing.assert_allclose(sol.ys, decay[:, None, None] * wave, atol=1e-6)
