"""The spectrum of a Gaussian kernel on points or trajectories, and their diffusion map."""

import dataclasses
import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.spatial.distance
from jaxtyping import Float

from ude.analysis.gaussian import Kernel, on_gpu, whole
from ude.analysis.lanczos import sizes, top_eigenpairs
from ude.core.errors import InputError, UdeWarning
from ude.core.solution import Solution

# A squared distance is a difference of squared norms. Beyond this many squared bandwidths from the
# centre, float32 would lose the kernel's fifth digit.
_FLOAT32_REACH = 100.0


@dataclasses.dataclass(frozen=True)
class Spectrum:
    values: Float[np.ndarray, " k"]
    """From the largest down."""
    vectors: Float[np.ndarray, "n k"]
    """Columns of length 1, each with its largest entry positive."""
    bandwidth: float
    diameter: float
    """The largest distance between two points."""


@dataclasses.dataclass(frozen=True)
class DiffusionMap:
    coordinates: Float[np.ndarray, "n k"]
    values: Float[np.ndarray, " k"]
    """The random walk's eigenvalues, after the first, which is 1."""
    bandwidth: float


def kernel_spectrum(
    points: Any,
    k: int | None = None,
    *,
    bandwidth: float | None = None,
    neighbors: int | None = None,
    tolerance: float = 1e-5,
) -> Spectrum:
    """Eigenvalues and eigenvectors of the matrix `exp(-distance² / (2 bandwidth²))`.

    Args:
        points: An array with a point in each row, or the `Solution` of an ensemble. Further axes
            are flattened, so that a whole trajectory is one point.
        k: How many of the largest to find, without storing the matrix. By default all of them.
        bandwidth: By default the root mean square distance between two different points.
        neighbors: Sets the bandwidth to the median distance of the neighbour with this rank.
        tolerance: With `k`, the limit on `|L v - λ v|` as a share of λ.
    """
    with jax.enable_x64():
        scaled, bandwidth = _scaled(_read_points(points), bandwidth, neighbors)
        kernel = Kernel(scaled)
        values, vectors = _decompose(scaled, kernel, _count(k, len(scaled)), tolerance)
        return Spectrum(values, _signed(vectors), bandwidth, kernel.diameter() * bandwidth)


def diffusion_map(
    points: Any,
    k: int = 2,
    *,
    bandwidth: float | None = None,
    neighbors: int | None = None,
    alpha: float = 1.0,
    time: float = 1.0,
    tolerance: float = 1e-5,
) -> DiffusionMap:
    """`k` coordinates in which distance is the diffusion distance of a random walk on the points.

    The constant eigenvector is left out. The distance is exact with all `n - 1` coordinates.

    Args:
        points, bandwidth, neighbors, tolerance: As in `kernel_spectrum`.
        alpha: 1 removes the effect of the sampling density, and 0 leaves all of it.
        time: The walk's steps. A coordinate is an eigenvector times its eigenvalue to this power.
    """
    if not (0 <= alpha <= 1 and 0 <= time < np.inf):
        raise InputError(f"alpha must be from 0 to 1, and time 0 or more, not {alpha} and {time}.")
    with jax.enable_x64():
        scaled, bandwidth = _scaled(_read_points(points), bandwidth, neighbors)
        k, kernel = _count(k, len(scaled) - 1), Kernel(scaled)
        evened = (kernel @ np.ones((len(scaled), 1))) ** -alpha
        degree = evened * (kernel @ evened)
        # The walk's matrix is similar to a symmetric one, whose first eigenvector is known.
        first = np.sqrt(degree / degree.sum())
        values, vectors = _decompose(scaled, kernel, k, tolerance, evened / np.sqrt(degree), first)
    if values[0] > 1 - 1e-6:
        warnings.warn(
            f"At a bandwidth of {bandwidth:.3g} the points fall into groups that the walk cannot "
            "cross, and the first coordinates only tell those apart. A larger one joins them.",
            UdeWarning,
            stacklevel=2,
        )
    return DiffusionMap(_signed(vectors / first) * values.clip(0, 1) ** time, values, bandwidth)


def _decompose(
    points: np.ndarray,
    kernel: Kernel,
    k: int,
    tolerance: float,
    scale: np.ndarray | None = None,
    known: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Of the kernel, or of it with rows and columns scaled and a known eigenvector taken out."""
    if not 0 < tolerance < 1:
        raise InputError(f"tolerance must be between 0 and 1, not {tolerance}.")
    n = len(points)

    def product(vectors: np.ndarray) -> np.ndarray:
        if scale is None or known is None:
            return kernel @ vectors
        return scale * (kernel @ (scale * vectors)) - known @ (known.T @ vectors)

    if 2 * sizes(k)[1] < n:
        noise = 8 * float(np.finfo(points.dtype).eps)
        return top_eigenpairs(product, n, k, tolerance, noise, float(known is not None))
    _check_memory(n, points.itemsize)
    matrix = whole(points, kernel.far)
    if scale is not None and known is not None:
        matrix = matrix * scale * scale.T - 2 * known * known.T
    if on_gpu():
        values, vectors = map(np.asarray, jnp.linalg.eigh(matrix, symmetrize_input=False))
    else:
        values, vectors = scipy.linalg.eigh(np.asarray(matrix).T, driver="evd", check_finite=False)
    return values[::-1][:k].astype(np.float64), vectors[:, ::-1][:, :k]


def _check_memory(n: int, itemsize: int) -> None:
    if on_gpu():
        room = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", np.inf)
    elif hasattr(os, "sysconf"):
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    if (needed := 5 * n * n * itemsize) > room:
        raise InputError(
            f"The whole decomposition of {n:,} points needs about {needed / 1e9:,.0f} GB, and the "
            f"device has {room / 1e9:,.0f} GB. Ask for the largest few, as in k=16."
        )


def _count(k: Any, most: int) -> int:
    if k is not None and not (isinstance(k, int | np.integer) and 1 <= k <= most):
        raise InputError(f"k must be a whole number from 1 to {most}, not {k!r}.")
    return most if k is None else int(k)


def _read_points(points: Any) -> Float[np.ndarray, "n d"]:
    if isinstance(points, Solution):
        if np.ndim(points.ok) != 1:
            raise InputError("points is not an ensemble. For the states as points, pass its .ys.")
        leaves = [np.reshape(y, (len(y), -1)) for y in jax.tree.leaves(points.ys)]
        points = np.hstack(leaves)
    try:
        x = np.asarray(points)
    except ValueError:
        x = np.zeros(())
    if x.dtype.kind not in "fiub" or x.ndim == 0 or len(x) < 2 or not x.size:
        raise InputError(
            "points must be an array of real numbers, with two or more rows of one length."
        )
    x = x.reshape(len(x), -1)
    if (bad := np.flatnonzero(~np.isfinite(x).all(axis=1))).size:
        raise InputError(
            f"{bad.size} of the points are not finite, the first in row {bad[0]}. Leave them out: "
            "for an ensemble, pass sol.ys[sol.ok]."
        )
    return x


def _scaled(x: np.ndarray, bandwidth: Any, neighbors: Any) -> tuple[np.ndarray, float]:
    """The points about their middle, in bandwidths. They stay float32 only if that is accurate."""
    if bandwidth is not None and (
        np.ndim(bandwidth) or np.array(bandwidth).dtype.kind not in "fiu"
    ):
        raise InputError(f"bandwidth must be a number, or None for the default, not {bandwidth!r}.")
    n, order = len(x), np.random.default_rng(0).permutation(len(x))
    # About the mean, one point far away would cost all the others their digits.
    centred = x - np.median(x[order[:256]].astype(np.float64), axis=0)
    squares = np.einsum("nd,nd->n", centred, centred)
    if neighbors is not None:
        if bandwidth is not None or not (
            isinstance(neighbors, int | np.integer) and 0 < neighbors < n
        ):
            raise InputError(f"neighbors must be from 1 to {n - 1}, with no bandwidth beside it.")
        rows = (scipy.spatial.distance.cdist(centred[i, None], centred)[0] for i in order[:256])
        bandwidth = np.median([np.partition(row, neighbors)[neighbors] for row in rows])
    elif bandwidth is None:
        bandwidth = np.sqrt(2 * centred.var(axis=0, ddof=1).sum())
    if not 0 < bandwidth < np.inf:
        raise InputError(
            f"The bandwidth is {bandwidth}. Give one above 0; none can be found from points that "
            "coincide, so drop repeated rows or raise neighbors."
        )
    single = x.dtype == np.float32 and squares.max() < _FLOAT32_REACH * bandwidth**2
    return (centred / bandwidth).astype(np.float32 if single else np.float64), float(bandwidth)


def _signed(vectors: np.ndarray) -> np.ndarray:
    return vectors * np.where(vectors.max(axis=0) < -vectors.min(axis=0), -1, 1).astype(np.int8)
