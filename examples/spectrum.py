"""The spectrum of a Gaussian kernel on 10,000 points in 15 dimensions, beside SciPy.

    python examples/spectrum.py [--small] [--points 200000] [--whole]

SciPy needs the stored matrix, so it is left out above 20,000 points.
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.linalg
import scipy.sparse.linalg

import ude

K = 16


def timed(label: str, work: Callable[[], Any]) -> Any:
    began = time.perf_counter()
    result = work()
    print(f"{label}: {time.perf_counter() - began:.3f} s", flush=True)
    return result


def peaks() -> np.ndarray:
    """The most megabytes held so far by the process, and by an accelerator's arrays."""
    process = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    return np.array([process * (1 if sys.platform == "darwin" else 1024), device]) / 1e6


def stored(points: np.ndarray, bandwidth: float) -> np.ndarray:
    scaled = (points - points.mean(axis=0)) / bandwidth
    halves = (scaled**2).sum(axis=1) / 2
    matrix = scaled @ scaled.T.copy()
    matrix -= halves
    matrix -= halves[:, None]
    return np.exp(matrix, out=matrix)


def main() -> None:
    parser = argparse.ArgumentParser(description="The spectrum of a Gaussian kernel.")
    parser.add_argument("--small", action="store_true", help="1,000 points")
    parser.add_argument("--points", type=int, default=10_000)
    parser.add_argument("--whole", action="store_true", help="also find every eigenpair")
    options = parser.parse_args()
    n = 1000 if options.small else options.points
    points = np.random.default_rng(0).random((n, 15)).astype(np.float32)

    print(f"{n:,} points on {jax.devices()[0].device_kind}")
    run, before = ude.kernel_spectrum, peaks()
    timed(f"top {K}, with compilation", lambda: run(points, K))
    top = timed(f"top {K}", lambda: run(points, K))
    print("peak memory grew by {:.0f} MB, and on the device by {:.0f} MB".format(*peaks() - before))
    print(f"D = {top.diameter**2:.6f}, s2 = {(top.bandwidth / top.diameter) ** 2:.6f}")
    print("eigenvalues:", *(f"{value:.4f}" for value in top.values))

    def compare(values: np.ndarray) -> None:
        print(f"  differs by {np.abs(np.sort(values)[::-1][:K] / top.values - 1).max():.1e}")

    if options.whole:
        compare(timed("all, with compilation", lambda: run(points)).values)
    if n <= 20_000:
        matrix = timed("SciPy, storing the matrix", lambda: stored(points, top.bandwidth))
        compare(timed("SciPy eigsh", lambda: scipy.sparse.linalg.eigsh(matrix, K, tol=1e-5))[0])
        if options.whole:
            compare(timed("SciPy eigh", lambda: scipy.linalg.eigh(matrix.T, driver="evd"))[0])


if __name__ == "__main__":
    main()
