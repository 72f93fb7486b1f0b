"""The largest eigenpairs of a symmetric matrix that is known only by its products."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from ude.core.errors import UdeError

_MOST_PRODUCTS = 2000


def sizes(k: int) -> tuple[int, int]:
    """Vectors in one product, and in the basis. Spare ones tell close eigenvalues apart."""
    block = -(-(k + max(k // 4, 8)) // 16) * 16
    return block, max(4 * block, 256)


def top_eigenpairs(
    product: Callable[[np.ndarray], np.ndarray],
    n: int,
    k: int,
    tolerance: float,
    noise: float,
    norm: float = 0.0,
) -> tuple[Float[np.ndarray, " k"], Float[np.ndarray, "n k"]]:
    """Block Lanczos with thick restarts. A product costs far more than the algebra around it.

    It ends when each `|A v - λ v|` is below `tolerance` times λ, or `noise` times the largest λ.
    `norm` stands in for that if it was taken out of the matrix, which leaves its rounding behind.
    """
    block, most = sizes(k)
    basis, images = np.empty((most, n)), np.empty((most, n))
    projected, used = np.zeros((most, most)), 0
    fresh = np.random.default_rng(0).normal(size=(block, n))
    for _ in range(_MOST_PRODUCTS):
        new, used = slice(used, used + block), used + block
        basis[new] = _orthonormal(fresh, basis[: new.start])
        images[new] = product(basis[new].T).T
        projected[new, :used] = images[new] @ basis[:used].T
        values, mixes = np.linalg.eigh(projected[:used, :used])
        values, mixes = values[::-1], np.ascontiguousarray(mixes.T[::-1])
        vectors = mixes[:block] @ basis[:used]
        fresh = mixes[:block] @ images[:used] - values[:block, None] * vectors
        errors = np.linalg.norm(fresh[:k], axis=1)
        if (errors <= np.maximum(tolerance * values[:k], noise * max(values[0], norm))).all():
            return values[:k], vectors[:k].T
        if used + block > most:
            kept = most // 2
            basis[:kept] = mixes[:kept] @ basis[:used]
            images[:kept] = mixes[:kept] @ images[:used]
            projected[:kept, :kept], used = np.diag(values[:kept]), kept
    raise UdeError(
        f"The eigenvalues did not converge in {_MOST_PRODUCTS} products. They lie too close "
        "together: raise the bandwidth or the tolerance."
    )


def _orthonormal(rows: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Twice over, since rows that lie almost in the basis leave little but rounding."""
    for _ in range(2):
        rows = rows - (rows @ basis.T) @ basis
        try:
            lower = np.linalg.cholesky(rows @ rows.T)
            scales = np.linalg.norm(lower, axis=1)
            if (lower.diagonal() > 1e-3 * scales).all():
                rows = np.linalg.inv(lower / scales[:, None]) / scales @ rows
                continue
        except np.linalg.LinAlgError:
            pass
        # Householder's is several times slower, but it stands rows that depend on each other.
        rows = np.linalg.qr(rows.T)[0].T
    return rows
