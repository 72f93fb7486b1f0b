"""Extremes of ten billion draws, and the worst peak of a million epidemics.

    python examples/extremes.py [--small] [--laws]

Each result is shown beside its exact value.
"""

import argparse
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

import ude


def timed(label: str, *args: Any, **options: Any) -> Any:
    """A short run is made again, to show its time without compilation."""
    for note in ("", ", once compiled"):
        began = time.perf_counter()
        found = ude.extremes(*args, **options)
        print(f"{label}{note}: {time.perf_counter() - began:.3f} s", flush=True)
        if note or time.perf_counter() - began > 30:
            return found


def exponential(u: jax.Array) -> jax.Array:
    return -jnp.log(1 - u)


def sir(t: jax.Array, y: jax.Array, rates: jax.Array) -> jax.Array:
    infections, recoveries = rates[0] * y[0] * y[1], rates[1] * y[1]
    return jnp.stack([-infections, infections - recoveries])


def rates_of(u: Any) -> jax.Array:
    """Log-normal rates of infection and recovery."""
    return jnp.array([0.3, 0.1]) * jnp.exp(0.15 * jax.scipy.special.ndtri(u))


def peak(u: jax.Array) -> jax.Array:
    return (
        ude.solve(sir, jnp.array([0.99, 0.01]), np.arange(0, 100, 0.5), rates_of(u)).ys[:, 1].max()
    )


def check_laws(n: int, repeats: int) -> None:
    """The j-th largest of n uniform numbers is 1 minus a Beta(j, n + 1 - j) variable."""
    found = ude.extremes(lambda u: u, n, repeats=repeats, k=5, quantiles=[0.5, 0.999], seed=n)
    samples = {1: found.max, 5: found.largest[:, 4]}
    samples |= {n // 2 + 1: found.quantiles[:, 0], n // 1000 + 1: found.quantiles[:, 1]}
    tests = {
        j: scipy.stats.kstest(1 - u, scipy.stats.beta(j, n + 1 - j).cdf) for j, u in samples.items()
    }
    report = ", ".join(f"{test.pvalue:.2f} for rank {j:,}" for j, test in tests.items())
    print(f"n = {n:.0e}, {repeats} repeats: Kolmogorov-Smirnov p = {report}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Streamed extremes and quantiles.")
    parser.add_argument("--small", action="store_true", help="a thousandth of the size")
    parser.add_argument("--laws", action="store_true", help="test against the exact laws instead")
    options = parser.parse_args()
    shrink = 1000 if options.small else 1
    print(jax.devices()[0].device_kind)
    if options.laws:
        for n, repeats in [(10**4, 100_000), (10**6, 10_000), (10**9, 200)]:
            check_laws(max(n // shrink, 10**4), min(repeats, 100) if options.small else repeats)
        return

    n = 10**10 // shrink
    found = timed(f"maximum of {n:.0e} exponential draws", exponential, n)
    print(f"  {found.max[0]:.3f}; expected {np.log(n) + np.euler_gamma:.3f}, with sd 1.28")
    found = timed(
        "their 100 largest and two quantiles", exponential, n, k=100, quantiles=[0.5, 0.9999]
    )
    print(f"  quantiles {found.quantiles[0]}; in the limit {-np.log([0.5, 1e-4])}")

    found = timed(f"worst peak of {10**6 // shrink:,} epidemics", peak, 10**6 // shrink, shape=2)
    with jax.enable_x64():
        infection, recovery = np.asarray(rates_of(found.uniforms[0, 0]))
    ratio = recovery / infection
    print(f"  {found.max[0]:.4f} at rates {infection:.3f} and {recovery:.3f}", end="")
    print(f"; the closed form there is {1 - ratio + ratio * np.log(ratio / 0.99):.4f}")


if __name__ == "__main__":
    main()
