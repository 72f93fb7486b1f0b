import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ude
from ude.core.tableaus import METHODS, explicit, tableau


def test_tsit5_matches_diffrax():
    tables, theirs = tableau("tsit5").tables, diffrax.Tsit5.tableau
    for row, expected in zip(tables["A"][1:], theirs.a_lower, strict=True):
        np.testing.assert_allclose(row[: len(expected)], expected, rtol=1e-15)
    np.testing.assert_allclose(tables["NODES"][1:], theirs.c, rtol=1e-15)
    np.testing.assert_allclose(tables["ERROR"], theirs.b_error, rtol=1e-14)


@pytest.mark.parametrize("name", ["tsit5", "dopri5"])
def test_the_interpolant_is_exact_for_quartics_and_meets_the_step(name):
    tables = tableau(name).tables
    for power in range(4):
        integrals = tables["DENSE"] @ tables["NODES"] ** power
        np.testing.assert_allclose(integrals, np.eye(4)[power] / (power + 1), atol=1e-13)
    np.testing.assert_allclose(tables["DENSE"].sum(0), tables["A"][-1], atol=1e-13)


@pytest.mark.parametrize("engine", ["fused", "diffrax"])
def test_a_butcher_tableau_is_all_that_a_method_needs(engine, monkeypatch):
    # Kutta's third order over the midpoint rule. Its last stage is not at the step's end.
    weights = np.array([1, 4, 1]) / 6
    kutta = explicit([[1 / 2], [-1, 2]], weights, weights - [0, 1, 0], order=3)
    monkeypatch.setitem(METHODS, "kutta3", lambda: kutta)

    def end(k, **options):
        rate, ts = lambda t, y, k: -k * y + 3 * t**2 + k * t**3, jnp.array([0.0, 0.3, 1.0])
        return ude.solve(rate, 1.0, ts, args=k, method="kutta3", engine=engine, **options).ys[-1]

    with jax.enable_x64():
        value, slope = jax.value_and_grad(end)(2.0, rtol=1e-7)
        assert (value, slope) == pytest.approx((1 + np.exp(-2), -np.exp(-2)), 1e-5)
        coarse, fine = (abs(end(2.0, dt=dt) - 1 - np.exp(-2)) for dt in (0.02, 0.01))
    assert coarse / fine == pytest.approx(8, 0.1)


def decay(t, y, k):
    return -k * y**2 * jnp.cos(t)


@pytest.mark.slow("diffrax-")
@pytest.mark.promise("diffrax-rodas5p", "diffrax-bosh3")
@pytest.mark.parametrize(
    ("method", "order"),
    [
        ("euler", 1),
        (diffrax.Heun(), 2),
        ("bosh3", 3),
        ("rk4", 4),
        (diffrax.Dopri5(), 5),
        ("rodas5p", 5),
    ],
)
def test_a_method_has_its_order_between_the_steps_too(engine, method, order, x64):
    def errors(dt):
        def end(k):
            ts = [0, 1 + dt / 3, 2] if order in (2, 3) else [0, 1, 2]
            return ude.solve(decay, 1.0, ts, k, method=method, dt=dt, engine=engine).ys[1], ts[1]

        (value, time), slope = jax.value_and_grad(end, has_aux=True)(0.7)
        exact = 1 / (1 + 0.7 * np.sin(time))
        return abs(value - exact) + abs(slope + np.sin(time) * exact**2)

    assert np.log2(errors(1 / 32) / errors(1 / 64)) == pytest.approx(order, abs=0.5)


def test_what_a_method_lacks_is_said(x64):
    with pytest.raises(ude.InputError, match="rk4 has no error estimate"):
        ude.solve(decay, 1.0, [0, 1], 0.7, method="rk4")
    with pytest.raises(ude.InputError, match="one term for the positions and one for the momenta"):
        ude.solve(decay, 1.0, [0, 1], 0.7, method=diffrax.SemiImplicitEuler(), dt=0.1)
    with pytest.raises(ude.InputError, match="a drift and a noise term"):
        ude.solve(decay, 1.0, [0, 1], 0.7, method=diffrax.ShARK(), dt=0.1)


@pytest.mark.promise
def test_an_implicit_explicit_method_runs(x64):
    sol = ude.solve(decay, 1.0, [0, 1], 0.7, method=diffrax.KenCarp4())
    assert sol.ys[1] == pytest.approx(1 / (1 + 0.7 * np.sin(1)), 1e-5)
