"""Five problems of the Test Set for IVP Solvers (CWI and University of Bari).

Each function takes `xp`, which is `numpy` or `jax.numpy`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np


def hires(xp: Any, y: Any) -> Any:
    binding = 280 * y[5] * y[7] - 1.81 * y[6]
    return xp.array(
        [
            -1.71 * y[0] + 0.43 * y[1] + 8.32 * y[2] + 0.0007,
            1.71 * y[0] - 8.75 * y[1],
            -10.03 * y[2] + 0.43 * y[3] + 0.035 * y[4],
            8.32 * y[1] + 1.71 * y[2] - 1.12 * y[3],
            -1.745 * y[4] + 0.43 * y[5] + 0.43 * y[6],
            -280 * y[5] * y[7] + 0.69 * y[3] + 1.71 * y[4] - 0.43 * y[5] + 0.69 * y[6],
            binding,
            -binding,
        ]
    )


def rober(xp: Any, y: Any) -> Any:
    slow, fast = 0.04 * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
    return xp.array([-slow, slow - fast, fast])


def vdpol(xp: Any, y: Any) -> Any:
    return xp.array([y[1], 1000 * (1 - y[0] ** 2) * y[1] - y[0]])


def orego(xp: Any, y: Any) -> Any:
    return xp.array(
        [
            77.27 * (y[1] + y[0] * (1 - 8.375e-6 * y[0] - y[1])),
            (y[2] - (1 + y[0]) * y[1]) / 77.27,
            0.161 * (y[0] - y[2]),
        ]
    )


def plei(xp: Any, y: Any) -> Any:
    places = y[:14].reshape(2, 7)
    apart = places[:, None, :] - places[:, :, None]
    pull = np.arange(1.0, 8) / ((apart**2).sum(0) + np.eye(7)) ** 1.5
    return xp.concatenate([y[14:], (apart * pull).sum(2).ravel()])


PROBLEMS: dict[str, Callable[[Any, Any], Any]] = {
    f.__name__.upper(): f for f in (hires, rober, vdpol, orego, plei)
}
