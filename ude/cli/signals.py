"""Turns Ctrl-C and SIGTERM into a request to stop, and ends a process that cannot hear it."""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_TO_STOP, _TO_WRITE = 3.0, 5.0  # Seconds.


@contextlib.contextmanager
def handled(handler: Callable[..., None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


class Deadline:
    """After a signal, calls `save`, and then ends the process unless the block ends in time.

    Python's handlers wait for a solve or a compiler to return. A thread that the signal wakes
    does not. A second signal ends the wait. Of nested deadlines, the innermost holds.
    """

    def __init__(
        self, farewell: str, save: Callable[[], None] = lambda: None, seconds: float = _TO_STOP
    ) -> None:
        self._save, self._farewell, self._seconds = save, farewell, seconds
        self.writing = False
        """Whether the fit has stopped, and earned some more time."""

    def __enter__(self) -> "Deadline":
        self._stack = stack = contextlib.ExitStack()
        if threading.current_thread() is threading.main_thread():
            heard, told = map(stack.enter_context, socket.socketpair())
            told.setblocking(False)
            thread = threading.Thread(target=self._watch, args=(heard,), daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(told.shutdown, socket.SHUT_WR)
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(told.fileno()))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _watch(self, heard: socket.socket) -> None:
        if _next(heard, None) == "end":
            return
        self._save()
        event = _next(heard, self._seconds)
        if event == "silence" and self.writing:
            event = _next(heard, _TO_WRITE)
        if event != "end":
            try:
                self._save()
                # The first code shows the cursor, which a progress bar hides.
                print("\x1b[?25h\n" * sys.stderr.isatty() + self._farewell, file=sys.stderr)
                sys.stderr.flush()
            finally:
                os._exit(1)


def _next(heard: socket.socket, seconds: float | None) -> str:
    heard.settimeout(seconds)
    try:
        while number := heard.recv(1):
            if number[0] in _SIGNALS:
                return "signal"
    except TimeoutError:
        return "silence"
    return "end"
