"""Other kinds of model. Each compiles a fit and a search of its own."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy
from scipy.integrate import solve_ivp

import ude

pytestmark = pytest.mark.slow


def observed(rates, starts, ts, sd):
    options = dict(t_eval=ts, rtol=1e-9, atol=1e-11)
    ys = np.array([solve_ivp(rates, ts[[0, -1]], start, **options).y.T for start in starts])
    return ys + np.random.default_rng(1).normal(0, sd, ys.shape)


class Pendulum(eqx.Module):
    force: eqx.nn.MLP
    drag: ude.Network
    push: ude.Parameter

    def __call__(self, t, y, args):
        return jnp.stack([y[1], self.force(y[0]) + self.drag(y[1])[0] + self.push * jnp.cos(t)])


def test_two_networks_in_one_equation_one_of_them_a_plain_mlp(tmp_path):
    def rates(t, y):
        return [y[1], -2 * np.sin(y[0]) - 0.2 * y[1] * abs(y[1]) + 0.3 * np.cos(t)]

    ts = np.linspace(0, 6, 50)
    data = ude.Dataset(ts, observed(rates, [[2.5, 0], [-1, 2]], ts, 0.01), columns=["q", "v"])
    force = eqx.nn.MLP("scalar", "scalar", 6, 1, jnp.tanh, key=jax.random.key(0))
    model = Pendulum(force, ude.Network(1, hidden=[4]), ude.Parameter(0.1))
    found = ude.discover(ude.fit(model, data))
    assert found[0].form == {"force": "c1*sin(q)", "drag": "c2*v*abs(v)"}
    rate = found[0].equations["v"].subs(dict(zip(sympy.symbols("t q v"), (1, 2, -1), strict=True)))
    assert float(rate) == pytest.approx(rates(1, [2, -1])[1], 0.02)
    trained = ude.train(found.save(tmp_path) / "discovered.yaml")
    assert trained.summary["parameters"] == pytest.approx(found.result.summary["parameters"], 1e-3)


def test_a_shared_constant_an_input_and_a_pooled_parameter(tmp_path):
    ts, lines = np.linspace(0, 12, 37), ["id,t,feed,x,y"]
    for i, (death, x0) in enumerate(((0.35, 1), (0.4, 6), (0.45, 3), (0.38, 9))):

        def rates(t, y, death=death):
            eaten = y[0] * y[1] / (2 + y[0])
            return [np.interp(t, ts, 1 + np.sin(ts)) - 1.2 * eaten, 0.7 * eaten - death * y[1]]

        ys = observed(rates, [[x0, 1]], ts, 0.02)[0]
        lines += [f"{i},{t},{1 + np.sin(t)},{x},{y}" for t, (x, y) in zip(ts, ys, strict=True)]
    (tmp_path / "d.csv").write_text("\n".join(lines))
    (tmp_path / "c.yaml").write_text("""
model:
  parameters: {death: {guess: 0.3, min: 0, pool: true}}
  states: {x: data, y: data}
  networks: {U: {outputs: 2, hidden: [8]}}
  define: {both: "U(x, y)"}
  equations: {x: "feed + both[0]", y: "both[1] - death*y"}
data: {path: d.csv, id: id, inputs: {feed: linear}}
""")
    best = ude.discover(ude.train(tmp_path / "c.yaml"))[0]
    assert best.form == {"U[0]": "c1*y*x/(c3 + x)", "U[1]": "c2*y*x/(c3 + x)"}
    assert list(best.constants.values()) == pytest.approx([-1.2, 0.7, 2], 0.05)
    assert best.equations["y"].free_symbols == set(sympy.symbols("x y death"))


class Front(eqx.Module):
    growth: ude.Network

    def __call__(self, t, u, args):
        return 0.5 * (jnp.roll(u, 1) - 2 * u + jnp.roll(u, -1)) + jax.vmap(self.growth)(u)[:, 0]


def test_one_network_that_is_mapped_over_the_cells_of_a_grid():
    def rates(t, u):
        return 0.5 * (np.roll(u, 1) - 2 * u + np.roll(u, -1)) + u * (1 - u)

    ts = np.linspace(0, 5, 16)
    data = ude.Dataset(ts, observed(rates, [0.3 * np.eye(6)[2] + 0.02], ts, 0.005)[0])
    best = ude.discover(ude.fit(Front(ude.Network(1, hidden=[4])), data))[0]
    assert best.form == {"growth": "c1*u1 + c2*u1^2"}
    assert list(best.constants.values()) == pytest.approx([1, -1], 0.03)


class Complete(eqx.Module):
    rate: ude.Parameter
    extra: ude.Network

    def __call__(self, t, y, args):
        return self.rate * y * (1 - y) + self.extra(y)


def test_nothing_is_found_where_nothing_is_missing():
    ts = np.linspace(0, 8, 40)
    data = ude.Dataset(ts, observed(lambda t, y: 0.9 * y * (1 - y), [[0.1], [1.8]], ts, 0.01))
    found = ude.discover(ude.fit(Complete(ude.Parameter(0.5), ude.Network(1, hidden=[4])), data))
    assert found.verdict == "no term" and found[0].text == {"extra": "0"}
    assert found[0].parameters["rate"] == pytest.approx(0.9, 0.02)
