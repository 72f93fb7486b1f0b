"""The attractors of a neuron whose conductances follow its calcium level, from 99,792 starts.

configs/neuron.yaml is the same model. Here it is plain Python, with helpers and global constants.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import ude

E_LEAK, E_CALCIUM, E_POTASSIUM = -50, 100, -70
TARGET, SLOW = 20, 500

GRID = {
    "V": np.linspace(-75, 75, 11),
    "n": np.linspace(0, 1, 6),
    "gCa": np.linspace(0, 1.5, 6),
    "gK": np.linspace(0, 3, 6),
    "Ca": np.linspace(0, 300, 7),
    "h": np.linspace(0, 20, 6),
}
WINDOW, END = np.linspace(7000, 7150.1, 1502), 10_000


def gate(x: jax.Array, middle: jax.Array | float, width: float) -> jax.Array:
    return 1 / (1 + jnp.exp((middle - x) / width))


def calcium_current(v: jax.Array, g: jax.Array) -> jax.Array:
    return g * (gate(v, -1, 7.5) + 0.1) * (v - E_CALCIUM)


def neuron(t: jax.Array, y: jax.Array, args: None) -> jax.Array:
    v, n, g_ca, g_k, ca, h = y
    current, high = calcium_current(v, g_ca), gate(ca, TARGET, 5)
    return jnp.array(
        [
            -0.5 * (v - E_LEAK) - current - g_k * n * (v - E_POTASSIUM),
            (gate(v, h + 10, 7.25) - n) * jnp.cosh((v - h - 10) / 29) / 3,
            (3 * (1 - high) - g_ca) / SLOW,
            (6 * high - g_k) / SLOW,
            10 * (-current - ca),
            (20 * (1 - high) - h) / SLOW,
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="take only the grid's 64 corners")
    parser.add_argument("--plot", default="neuron.png", help="the picture to write")
    options = parser.parse_args()
    grid = {name: x[[0, -1]] for name, x in GRID.items()} if options.small else GRID

    began = time.perf_counter()
    basins = ude.attractors(neuron, grid, window=WINDOW, until=END, progress=True)
    print(basins)
    print(f"{time.perf_counter() - began:.1f} s on the {basins.engine} engine, with compilation")

    figure = Figure(figsize=(12, 3.4), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    basins.plot_basins("V", "Ca", at={"n": 0, "gCa": 0, "gK": 3, "h": 0}, ax=left)
    basins.plot_traces("V", ax=middle)
    basins.plot_usage(ax=right)
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
