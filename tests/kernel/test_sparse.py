"""Large stiff models, whose kernels are tables with sparse Jacobians. SciPy is the reference."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from emulated_gpu import emulated_gpu
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import ude
from ude.kernel import geometry
from ude.kernel.sparse import lu_pattern

pytestmark = pytest.mark.usefixtures("x64")
TS = np.array([0.0, 0.01, 1.0, 30.0])


def network(species):
    """Reversible bindings A + B = C, mostly among neighbours, at rates over seven decades."""
    rng = np.random.default_rng(0)
    bound = np.arange(2 * species) // 2
    left, right = ((bound + rng.integers(1, 9, len(bound))) % species for _ in range(2))
    right[::10] = 0  # a hub, as ATP is
    stoichiometry = np.zeros((species, len(bound)))
    for rows, sign in ((left, -1), (right, -1), (bound, 1)):
        np.add.at(stoichiometry, (rows, np.arange(len(bound))), sign)

    def rates(t, y, log_k):
        k = jnp.exp(log_k)
        flux = k[0] * y[left] * y[right] - k[1] * y[bound]
        return stoichiometry @ flux + 0.1 * jnp.cos(t) ** 2 - 0.2 * y

    log_k = rng.uniform(-4, 12, len(bound)) + rng.normal(0, 0.5, (2, len(bound)))
    return rates, rng.uniform(0.5, 1.5, species), log_k


@pytest.mark.slow("500")
@pytest.mark.promise("500")
@pytest.mark.parametrize("species", [70, 500])
def test_a_reaction_network(species):
    rates, y0, log_k = network(species)
    rng = np.random.default_rng(1)
    weights, direction = rng.normal(size=(4, species)), rng.normal(size=log_k.shape)
    rate, jacobian = jax.jit(rates), jax.jit(jax.jacfwd(rates, 1))

    def scipy_s(step):
        args = (log_k + step * direction,)
        found = solve_ivp(
            rate, (0, 30), y0, "BDF", TS, args=args, jac=jacobian, rtol=1e-9, atol=1e-11
        )
        return found.y.T

    def solved(log_k):
        return ude.solve(rates, y0, TS, log_k, rtol=1e-7)

    sol = solved(log_k)
    assert sol.ok and sol.stiff and sol.engine == "fused" and "rodas5p" in sol.method
    np.testing.assert_allclose(sol.ys, scipy_s(0), 1e-5, 1e-7)
    slope = (scipy_s(3e-4) - scipy_s(-3e-4)) / 6e-4
    gradient = jax.grad(lambda x: jnp.vdot(solved(x).ys, weights))(log_k)
    assert np.vdot(gradient, direction) == pytest.approx(np.vdot(slope, weights), 1e-3)
    tangent = jax.jvp(lambda x: solved(x).ys, (log_k,), (direction,))[1]
    np.testing.assert_allclose(tangent, slope, atol=1e-3 * np.abs(slope).max())


@pytest.mark.promise
def test_the_length_of_the_tape_changes_no_bit(monkeypatch):
    """A tabulated model's depends on the number of threads."""
    rates, y0, log_k = network(70)
    plan, doses = geometry.cpu_geometry, ude.Doses([0.5], y0[None])

    def gradient(steps):
        monkeypatch.setattr(geometry, "cpu_geometry", lambda *a: plan(*a)._replace(tape=steps))
        jax.clear_caches()

        def total(log_k):
            return ude.solve(rates, y0, TS, log_k, doses=doses, method="rodas5p").ys.sum()

        with jax.default_device(jax.devices("cpu")[0]):
            return jax.grad(total)(log_k)

    whole = gradient(2**15)
    assert np.isfinite(whole).all() and whole.any()
    np.testing.assert_array_equal(gradient(11), whole)


@pytest.mark.parametrize(
    ("cells", "gpu"),
    [(30, False), *(pytest.param(n, True, marks=pytest.mark.promise) for n in (30, 80))],
)
def test_stiff_springs_with_a_dose_beside_soft_ones(cells, gpu):
    """The Jacobian has zeros on its diagonal. A GPU hands the larger chain to its host."""
    half, springs = cells // 2, np.array([1.0, 1e8, 3e7])
    y0 = np.concatenate([np.sin(np.arange(half)), np.zeros(half)])

    def rates(t, y, k):
        x, v = y[:half], y[half:]
        return jnp.concatenate([v, k * (jnp.roll(x, 1) - 2.5 * x + jnp.roll(x, -1) - v) + 3 * v])

    def exact(k):
        matrix = np.array(jax.jacfwd(rates, 1)(0.0, y0, k))
        return (expm(0.5 * matrix) @ (expm(0.5 * matrix) @ y0 + y0))[1]

    def ends(springs, amount):
        options = {"doses": ude.Doses([0.5], amount * y0[None]), "rtol": 1e-7}
        sol = ude.solve_ensemble(rates, np.tile(y0, (3, 1)), [0, 1], springs, **options)
        return sol.ys[:, 1, 1].sum(), sol

    emulate = gpu and jax.default_backend() == "cpu"
    with emulated_gpu() if emulate else contextlib.nullcontext():
        (by_spring, by_dose), sol = jax.jit(jax.grad(ends, (0, 1), has_aux=True))(springs, 1.0)
        jax.block_until_ready(by_spring)
    assert list(sol.stiff) == [False, True, True] and "rodas5p" in sol.method
    np.testing.assert_allclose(sol.ys[:, 1, 1], [exact(k) for k in springs], 1e-5)
    assert by_spring[0] == pytest.approx((exact(1.0001) - exact(0.9999)) / 2e-4, 1e-5)
    late = [(expm(0.5 * np.array(jax.jacfwd(rates, 1)(0.0, y0, k))) @ y0)[1] for k in springs]
    assert by_dose == pytest.approx(sum(late), 1e-5)


@pytest.mark.promise
def test_a_large_model_with_an_event_and_kinks():
    rates, y0 = np.logspace(-1, 6, 300), np.ones(300)

    def halved_at(level):
        def model(t, y, _):
            return -rates * y.at[1].set(jnp.maximum(y[1], 0.2))

        event = ude.Event(lambda t, y, _: y[0] - level, stop=True)
        return ude.solve(model, y0, [0, 100], events=event, engine="fused").events.ts[0]

    time, slope = jax.value_and_grad(halved_at)(0.5)
    assert (time, slope) == pytest.approx((10 * np.log(2), -20), 1e-4)


def test_fast_exchanges_lose_nothing_to_rounding():
    """Slow terms are added between fast ones that cancel, and are below their last bit."""

    def rates(t, y, k):
        there, back = k * y[:20], 3 * k * y[20:]
        return jnp.concatenate([back - 1e-3 * y[:20] - there, there - 1e-3 * y[20:] - back])

    y0 = np.repeat([0.75, 0.25], 20)
    with jax.default_device(jax.devices("cpu")[0]):
        sol = ude.solve(rates, y0, [0, 1e3], 1e8, rtol=1e-9, atol=1e-12, method="rodas5p")
    np.testing.assert_allclose(sol.ys[1], y0 / np.e, 1e-7)


@pytest.mark.slow
def test_the_cell_cycle_of_lang_2024(shared_data):
    folder = shared_data / "petab_benchmarks" / "Lang_PLOSComputBiol2024"
    problem = ude.read_petab(folder / f"{folder.name}.yaml")
    table = pd.read_csv(folder / f"simulatedData_{folder.name}.tsv", sep="\t")
    np.testing.assert_allclose(problem.simulate().simulation, table.simulation, 2e-5)
    gradient, rng = problem.gradient(), np.random.default_rng(0)
    listed = pd.read_csv(folder / f"parameters_{folder.name}.tsv", sep="\t", index_col=0)
    inside = listed.query("1.01 * lowerBound < nominalValue < 0.99 * upperBound").index
    for _ in range(2):
        change = {k: 1e-6 * rng.normal() * problem.nominal[k] for k in gradient if k in inside}
        above, below = (
            problem.score({k: problem.nominal[k] + way * x for k, x in change.items()})["objective"]
            for way in (1, -1)
        )
        along = sum(gradient[name] * x for name, x in change.items())
        assert along == pytest.approx((above - below) / 2, 1e-5)


def test_the_pattern_holds_all_of_the_factors():
    rng = np.random.default_rng(0)
    for _ in range(20):
        matrix = (rng.random((30, 30)) < 0.08) * rng.normal(size=(30, 30))
        pattern = lu_pattern([np.flatnonzero(row).tolist() for row in matrix])
        held = np.zeros((30, 30), bool)
        held[np.repeat(np.arange(30), np.diff(pattern.starts)), pattern.columns] = True
        order = np.ix_(pattern.order, pattern.order)
        factors = (10 * np.eye(30) - matrix)[order]
        for k in range(30):
            factors[k + 1 :, k + 1 :] -= np.outer(factors[k + 1 :, k], factors[k, k + 1 :])
        np.testing.assert_array_equal(factors != 0, held[order])


def test_a_hub_is_eliminated_last():
    assert len(lu_pattern([range(50), *([0] for _ in range(49))]).columns) == 50 + 2 * 49
