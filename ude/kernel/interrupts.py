"""Let Ctrl-C and SIGTERM end a fused solve that is running."""

import contextlib
import threading
from collections.abc import Iterator

from ude.kernel import runtime

_MESSAGE = "A signal ended a fused solve"  # as in handler.h


class Interrupted(KeyboardInterrupt):
    """A signal ended a solve, which has no result."""


@contextlib.contextmanager
def as_interrupt() -> Iterator[None]:
    """XLA reports a solve that a signal ended as an error of its own."""
    try:
        yield
    except Exception as error:  # its type depends on how the call was dispatched
        if _MESSAGE not in str(error):
            raise
        raise Interrupted from None


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Inside, a signal that Python handles also ends fused solves, with `Interrupted`.

    A CPU kernel stops at once. A GPU kernel runs to its end. No other starts until the block is
    left. Set Python's handlers first: a later `signal.signal` takes this one's place.
    """
    if threading.current_thread() is not threading.main_thread() or runtime.obstacle("cpu"):
        yield
        return
    library = runtime.handler()
    library.ude_enter_block()
    try:
        with as_interrupt():
            yield
    finally:
        library.ude_leave_block()
