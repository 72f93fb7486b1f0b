"""Bounds the memory of compiled programs, in a process that fits one model after another.

JAX keeps thousands of them, at megabytes each. A new function, such as a lambda in a loop, or data
of a new shape makes new ones. JAX can only forget them all, its other users' too.
"""

import contextlib
from collections.abc import Iterator

import jax
import jax.extend

MOST_FITS = 20
_peaks: list[int] = []
"""The programs after each fit that set a record. Short-lived ones do not keep doing that."""


def programs() -> int:
    return sum(len(each.live_executables()) for each in jax.extend.backend.backends().values())


@contextlib.contextmanager
def forgetting() -> Iterator[None]:
    """Around a fit. JAX's caches are emptied after every `MOST_FITS` that have added to them."""
    before = programs()
    try:
        yield
    finally:
        if (after := programs()) > max([before, *_peaks]):
            _peaks.append(after)
        if len(_peaks) >= MOST_FITS:
            _peaks.clear()
            jax.clear_caches()
