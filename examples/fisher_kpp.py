"""Learns the reaction term and the diffusion stencil of the Fisher-KPP equation from 11 snapshots.

    python examples/fisher_kpp.py

The data come from u_t = 0.01 u_xx + u (1 - u) on 26 periodic points, solved by SciPy. The problem
is that of Rackauckas et al., "Universal Differential Equations for Scientific Machine Learning".
"""

import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

import ude

DX = 0.04


class ReactionDiffusion(eqx.Module):
    sides: ude.Parameter
    reaction: ude.Network

    @property
    def stencil(self) -> jax.Array:
        """Its weights sum to zero."""
        left, right = jnp.asarray(self.sides)
        return jnp.stack([left, -left - right, right])

    def __call__(self, t: jax.Array, u: jax.Array, args: None) -> jax.Array:
        left, middle, right = self.stencil
        diffusion = left * jnp.roll(u, 1) + middle * u + right * jnp.roll(u, -1)
        return diffusion + jax.vmap(self.reaction)(u)[:, 0]


def snapshots() -> ude.Dataset:
    def rate(t: float, u: np.ndarray) -> np.ndarray:
        return 0.01 * (np.roll(u, 1) - 2 * u + np.roll(u, -1)) / DX**2 + u * (1 - u)

    x, ts = DX * np.arange(26), np.linspace(0, 5, 11)
    start = (np.tanh((x - 0.4) / 0.02) - np.tanh((x - 0.6) / 0.02)) / 2
    return ude.Dataset(ts, solve_ivp(rate, (0, 5), start, t_eval=ts, rtol=1e-10, atol=1e-12).y.T)


def main() -> tuple[float, np.ndarray]:
    """The reaction's largest error as a share of its peak, and the stencil in units of its own."""
    data, began = snapshots(), time.perf_counter()
    model = ReactionDiffusion(ude.Parameter([1.0, 2.0]), ude.Network(1, hidden=[8]))
    learned = ude.fit(model, data, loss="squares").model
    print(f"Fitted in {time.perf_counter() - began:.0f} s, compilation included.")

    u = np.linspace(0, 1, 101)
    error = float(np.abs(jax.vmap(learned.reaction)(u)[:, 0] - u * (1 - u)).max() / 0.25)
    stencil = np.asarray(learned.stencil) * DX**2 / 0.01
    print(f"The reaction is off by at most {error:.2%} of its peak, for u from 0 to 1.")
    print(f"The stencil is {stencil.round(4)} times 0.01 / dx^2.")
    return error, stencil


if __name__ == "__main__":
    main()
