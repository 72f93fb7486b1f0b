"""A Gaussian kernel matrix, computed a tile at a time and never stored."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# TensorFloat-32, a GPU's default, would leave three digits of each distance.
_dot = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)

# Beyond this many bandwidths from the centre, a difference of squared norms loses the ninth digit.
_REACH = 1e3


def on_gpu() -> bool:
    return jnp.zeros(()).devices().pop().platform != "cpu"


def is_far(points: Float[np.ndarray, "n d"]) -> bool:
    return bool(np.einsum("nd,nd->n", points, points).max() > _REACH**2)


def _exponents(a: Float[Array, "n d"], b: Float[Array, "m d"], far: bool) -> Float[Array, "n m"]:
    """Minus half the squared distances. Those of `far` points are summed term by term."""
    if far:

        def add(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
            return total - (pair[0][:, None] - pair[1]) ** 2 / 2, None

        return jax.lax.scan(add, jnp.zeros((len(a), len(b)), a.dtype), (a.T, b.T))[0]
    halves = [jnp.sum(x * x, axis=1) / 2 for x in (a, b)]
    return jnp.minimum(_dot(a, b.T) - halves[0][:, None] - halves[1], 0)


@functools.partial(jax.jit, static_argnames="far")
def whole(points: Float[Array, "n d"], far: bool) -> Float[Array, "n n"]:
    return jnp.where(jnp.eye(len(points), dtype=bool), 1, jnp.exp(_exponents(points, points, far)))


@functools.partial(jax.jit, static_argnames="far")
def _product(tiles: Array, vectors: Array, pairs: Array, far: bool = False) -> Array:
    """The matrix is symmetric, so a tile above the diagonal serves its mirror image too."""

    def diagonal(tile: tuple[Array, Array]) -> Array:
        return _dot(jnp.exp(_exponents(tile[0], tile[0], far)), tile[1])

    def add(total: Array, pair: Array) -> tuple[Array, None]:
        i, j = pair
        kernel = jnp.exp(_exponents(tiles[i], tiles[j], far))
        total = total.at[i].add(_dot(kernel, vectors[j]))
        return total.at[j].add(_dot(vectors[i].T, kernel).T), None

    return jax.lax.scan(add, jax.lax.map(diagonal, (tiles, vectors)), pairs)[0]


@jax.jit
def _farthest(tiles: Array, pairs: Array) -> Array:
    return jax.lax.map(lambda at: _exponents(tiles[at[0]], tiles[at[1]], False).min(), pairs).min()


class Kernel:
    """Of points that are centred, and in units of the bandwidth."""

    def __init__(self, points: Float[np.ndarray, "n d"]) -> None:
        self.size, self.dtype, self.far = len(points), points.dtype, is_far(points)
        # On a CPU a tile should stay in the cache. On a GPU it should be worth its launches.
        side = int(np.clip(self.size / 8, 1024, 8192)) if on_gpu() else 512
        self.count = -(-self.size // side)
        self.side = -(-self.size // (8 * self.count)) * 8
        # A padded point repeats the first, and so adds no distance.
        self._tiles = jnp.asarray(self._tiled(points, points[0]))
        self._pairs = jnp.asarray(np.stack(np.triu_indices(self.count, 1), axis=1))

    def _tiled(self, rows: np.ndarray, filler: np.ndarray | float = 0.0) -> np.ndarray:
        padded = np.full((self.count * self.side, rows.shape[1]), filler, self.dtype)
        padded[: self.size] = rows
        return padded.reshape(self.count, self.side, -1)

    def __matmul__(self, vectors: Float[np.ndarray, "n b"]) -> Float[np.ndarray, "n b"]:
        found = _product(self._tiles, self._tiled(vectors), self._pairs, self.far)
        return np.asarray(found).reshape(-1, vectors.shape[1])[: self.size].astype(np.float64)

    def diameter(self) -> float:
        pairs = np.stack(np.triu_indices(self.count), axis=1)
        return float(np.sqrt(-2 * float(_farthest(self._tiles, pairs))))
