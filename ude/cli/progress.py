"""Shows a fit's progress on stderr, and turns Ctrl-C into a request to stop."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ude.cli.signals import handled

_QUIET_SECONDS = 5.0


def _losses(line: Any) -> str:
    pairs = (("loss", line.loss), ("held out", line.held_out))
    return ", ".join(f"{name} {value:.5g}" for name, value in pairs if value is not None)


@contextlib.contextmanager
def _bar() -> Iterator[Callable[[Any], None]]:
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[losses]}"),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=5,
    ) as bar:
        task = bar.add_task("compiling", total=None, losses="")

        def show(line: Any) -> None:
            if line is None:
                return bar.update(task, description="writing the run", completed=0, losses="")
            # One more than the total, since a bar that is full stops its clock.
            total, text = (line.total or 2 * line.step) + 1, f"{line.stage}, step {line.step}"
            bar.update(
                task, description=text, completed=line.step, total=total, losses=_losses(line)
            )

        yield show


def _lines() -> Callable[[Any], None]:
    last: Any = None

    def show(line: Any) -> None:
        nonlocal last
        if line is None:
            return print("Writing the run.", file=sys.stderr)
        if last is None or line.stage != last.stage or line.seconds > last.seconds + _QUIET_SECONDS:
            last, step = line, f"{line.step}/{line.total}" if line.total else line.step
            print(
                f"{line.seconds:6.1f} s  {line.stage}, step {step}: {_losses(line)}",
                file=sys.stderr,
            )

    return show


class Watcher:
    """A `progress` function for `ude.fit`. It asks the fit to stop once a signal has come."""

    def __init__(self) -> None:
        self.interrupted = False
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "Watcher":
        self._show = self._stack.enter_context(_bar()) if sys.stderr.isatty() else _lines()
        self._stack.enter_context(handled(self._interrupt))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def __call__(self, line: Any) -> bool:
        self._show(line)
        return self.interrupted

    def writing(self) -> None:
        self._show(None)

    def _interrupt(self, *_: object) -> None:
        if not self.interrupted:
            self.interrupted = True
            print("Stopping, and saving the best so far.", file=sys.stderr)
