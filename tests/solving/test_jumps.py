"""A derivative across a rate that jumps on a state comes with a warning, and no other does."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ude

NET = eqx.nn.MLP(2, 1, 8, 2, activation=jax.nn.elu, key=jax.random.key(0))

JUMPS = {
    "a tank that empties": lambda x, v, k: jnp.where(x > 0, -k, 0.0),
    "dry friction": lambda x, v, k: -k * jnp.sign(v) - x,
    "a threshold that is an argument": lambda x, v, k: (x < k) * 2.0 - x,
    "a small state": lambda x, v, k: jnp.where(x > 3e-4, -k * x, -2 * k * x),
    "a large state": lambda x, v, k: jnp.where(x < 5e6, -k * x, -2 * k * x),
    "a curved boundary": lambda x, v, k: jax.lax.cond(x**2 + v**2 > 4, lambda: -k, lambda: k),
    "a sawtooth": lambda x, v, k: k * jnp.mod(x, 2.0),
    "a table": lambda x, v, k: k * jnp.array([1.0, 3, 2])[jnp.clip(x, 0, 2).astype(int)],
    "beside a network": lambda x, v, k: NET(jnp.stack([x, v]))[0] + k * jnp.heaviside(v, 0.5),
    "in a jitted helper": jax.jit(lambda x, v, k: k * jnp.floor(x)),
}
BENDS = {
    "a hinge": lambda x, v, k: jnp.where(x > 1.5, k * (x - 1.5), 0.0),
    "a hinge at an argument": lambda x, v, k: jnp.where(x > k, x - k, 0.0),
    "a guarded root": lambda x, v, k: -k * jnp.sqrt(jnp.where(x > 0, x, 0.0)),
    "a signed power": lambda x, v, k: -k * jnp.sign(v) * jnp.abs(v) ** 0.3,
    "a contact": lambda x, v, k: jnp.where(x - v < 0.3, k * (x - v - 0.3), 0.0),
    "an angle": lambda x, v, k: k * jnp.sin(jnp.mod(x, 2 * np.pi)),
    "an interpolation": lambda x, v, k: k * jnp.interp(x, jnp.arange(3.0), jnp.array([1.0, 3, 2])),
    "a network": lambda x, v, k: k * NET(jnp.stack([x, v]))[0],
}


def differentiate(term, rate=1.0):
    def model(t, y, k):
        return jnp.stack([term(y[0], y[1], k), rate * y[0]])

    def end(k):
        return ude.solve(model, jnp.ones(2), [0.0, 1.0], k).ys[-1, 0]

    jax.eval_shape(jax.grad(end), 0.7)
    return end


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["32", "64"])
def precision(request):
    with jax.enable_x64(request.param), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*a rate jumps")
        warnings.filterwarnings("ignore", "Using the slower")
        yield


@pytest.mark.parametrize("name", JUMPS)
def test_a_jump_is_named_by_its_line(name, precision):
    with pytest.warns(ude.UdeWarning, match=r"test_jumps.py, line \d+: a rate jumps"):
        end = differentiate(JUMPS[name])
    jax.eval_shape(end, 0.7)  # the values are right, so they get no warning


@pytest.mark.parametrize("name", BENDS)
def test_a_bend_is_no_jump(name, precision):
    assert jax.eval_shape(differentiate(BENDS[name]), 0.7).shape == ()


def test_a_mode_that_never_moves_is_no_jump(precision):
    differentiate(lambda x, v, k: jnp.where(v > 0.5, -k, k) * x, rate=0.0)
    with pytest.warns(ude.UdeWarning, match="a rate jumps"):
        differentiate(lambda x, v, k: jnp.where(v >= 0.5, -k, k) * x)
