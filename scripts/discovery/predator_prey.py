"""The Lotka-Volterra study of Rackauckas et al. (2020), and the same with nothing missing."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

import ude

LEVELS = (0.001, 0.005, 0.01, 0.025, 0.05)
TIMES = np.linspace(0, 3, 31)


class Model(eqx.Module):
    U: ude.Network
    known: float
    """1 if the model has the interaction too, so that nothing is missing."""

    def __call__(self, t: float, state: jnp.ndarray, args: None) -> jnp.ndarray:
        x, y = state
        meetings = self.known * x * y
        return jnp.stack([1.3 * x - 0.9 * meetings, 0.8 * meetings - 1.8 * y]) + self.U(x, y)


def make_model(complete: bool = False) -> Model:
    return Model(ude.Network(2, 2), float(complete))


def make_data(level: float, seed: int) -> ude.Dataset:
    def rates(t: float, state: np.ndarray) -> list[float]:
        x, y = state
        return [1.3 * x - 0.9 * x * y, 0.8 * x * y - 1.8 * y]

    ys = solve_ivp(rates, (0, 3), [0.44249296, 4.6280594], t_eval=TIMES, rtol=1e-11, atol=1e-12).y.T
    noise = np.random.default_rng([seed, round(level * 1e4)]).normal(size=ys.shape)
    return ude.Dataset(TIMES, ys + level * ys.mean(axis=0) * noise, columns=["x", "y"])
