"""Derivatives of derivatives. The references are JAX's own, of closed forms."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ude

pytestmark = pytest.mark.usefixtures("x64")
FORWARD, REVERSE = jax.jacfwd, jax.jacrev
POINT = np.array([0.8, 2.0, 0.3, 1.5])


def logistic(p, engine):
    rate, capacity, y0, end = p
    options = {"rtol": 1e-9, "engine": engine, "method": "tsit5"}
    return (
        ude.solve(
            lambda t, y, _: rate * y * (1 - y / capacity), y0, jnp.stack([0, 1, end]), **options
        )
        .ys[1:]
        .prod()
    )


def closed_form(p):
    rate, capacity, y0, end = p
    return jnp.prod(capacity / (1 + (capacity / y0 - 1) * jnp.exp(-rate * jnp.stack([1, end]))))


def taken(order, function):
    for way in order:
        function = {"f": FORWARD, "r": REVERSE}[way](function)
    return function


@pytest.mark.slow("diffrax", "ff", "fr")
@pytest.mark.promise("fused-rfr", "diffrax-rf]")
@pytest.mark.parametrize("order", ["rf", "rr", "fr", "ff", "rfr", "frr"])
def test_every_order(engine, order, assert_close):
    found = jax.jit(taken(order, lambda p: logistic(p, engine)))(POINT)
    assert_close(found, taken(order, closed_form)(POINT), 1e-6)


@pytest.mark.promise
def test_a_gradient_through_a_gradient_step_of_an_ensemble(assert_close):
    """A rate that does not depend on the state gives a closed form for any network."""
    weights, rest = eqx.partition(
        eqx.nn.MLP(2, 1, 9, 2, jnp.tanh, key=jax.random.key(0)), eqx.is_array
    )
    xs = np.random.default_rng(0).normal(size=(11, 2))

    def solved(weights, xs):
        net = eqx.combine(weights, rest)
        return ude.solve_ensemble(
            lambda t, y, x: net(x) * y, np.ones((11, 1)), [0, 1], xs, rtol=1e-9, atol=1e-12
        ).ys[:, 1]

    def exact(weights, xs):
        return jnp.exp(jax.vmap(eqx.combine(weights, rest))(xs))

    def through(function):
        def after_a_step(weights, xs):
            slopes = jax.grad(lambda w: jnp.mean((function(w, xs) - 2) ** 2))(weights)
            return jnp.sum(
                function(jax.tree.map(lambda w, g: w - 0.3 * g, weights, slopes), xs) ** 2
            )

        return jax.jit(jax.grad(after_a_step, (0, 1)))(weights, xs)

    assert_close(through(solved), through(exact), 1e-6)


@pytest.mark.promise
def test_a_kink_bends_the_second_derivative(assert_close):
    """y falls at the rate 1 to the level c, and then decays."""

    def solved(p):
        return ude.solve(lambda t, y, _: -jnp.minimum(y / p[1], 1), p[0], [0, 3], rtol=1e-9).ys[1]

    def exact(p):
        return p[1] * jnp.exp(-(3 - (p[0] - p[1])) / p[1])

    point = jnp.array([2.0, 0.7])
    assert_close(jax.hessian(solved)(point), jax.hessian(exact)(point), 1e-6)


@pytest.mark.promise
def test_doses_their_times_and_constraints(assert_close):
    def solved(p):
        doses = ude.Doses(p[2:3], jnp.stack([p[1], 0])[None])

        def model(t, y, _):
            return jnp.stack([-y[1], y[1] - p[0] * y[0]])

        return (
            ude.solve(model, np.ones(2), [0, 2], doses=doses, mass=[1, 0], rtol=1e-9)
            .ys[:, 1]
            .prod()
        )

    def exact(p):
        return p[0] ** 2 * (jnp.exp(-2 * p[0]) + p[1] * jnp.exp(-p[0] * (2 - p[2])))

    assert_close(jax.jit(jax.hessian(solved))(POINT[:3]), jax.hessian(exact)(POINT[:3]), 1e-6)


def test_a_jump_that_a_parameter_moves_is_refused():
    def end(k):
        return ude.solve(lambda t, y, _: jnp.where(y > k, -1.0, -2.0), 1.0, [0, 1]).ys[1]

    with pytest.raises(ude.UdeError, match="first derivatives only"):
        jax.jit(jax.hessian(end)).lower(0.5)
