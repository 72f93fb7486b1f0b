"""What `discover` returns."""

import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from ude.api.candidate import CONFIG, TABLE, Candidate, Source
from ude.api.result import Result
from ude.core.errors import InputError, UdeWarning
from ude.data import frames
from ude.data.text import read_bytes
from ude.optim.monitor import Monitor
from ude.runs import folder
from ude.runs.summary import TextTable, number

FORMAT = 1
FACTS = "discovered.json"
_SHOWN = 5


class Discovery:
    """Candidates in order, the best first. Printing it shows them, and what the data can tell."""

    def __init__(self, candidates: list[Candidate], source: Source, monitor: Monitor) -> None:
        self._candidates, self._source = candidates, source
        self._seconds, self._stopped = monitor.elapsed, monitor.stopped

    def __len__(self) -> int:
        return len(self._candidates)

    def __getitem__(self, place: Any) -> Any:
        return self._candidates[place]

    def __iter__(self) -> Iterator[Candidate]:
        return iter(self._candidates)

    def __repr__(self) -> str:
        return "\n\n".join([repr(self[0]), *map(str, self._tables()), *self.notes])

    def _repr_html_(self) -> str:
        from ude.report import page

        notes = map(page.paragraph, self.notes)
        return page.in_notebook(page.code(repr(self[0])), page.tables(*self._tables()), *notes)

    @property
    def result(self) -> Result:
        """The best candidate, as a fit."""
        return self[0].result

    @property
    def verdict(self) -> str:
        """ "found", "ambiguous", "no term" or "poor fit". `notes` says why."""
        findings = self._source.findings
        if findings.excess is not None:
            return "poor fit"
        return "no term" if not self[0].constants else "ambiguous" if findings.rivals else "found"

    @property
    def notes(self) -> list[str]:
        findings, data, notes = self._source.findings, self._source.outcome.data, []
        if self._stopped:
            notes.append("The search was stopped early. This is the best that it had found.")
        if findings.excess is not None:
            notes.append(
                "No formula fits as well as the network. Allowing for the unknowns of each, the "
                f"best one's error is {findings.excess:.2f} times the network's. Add terms of your "
                "own, or allow more."
            )
        elif not self[0].constants:
            notes.append(
                "No term: the data gives no evidence that anything is missing from the model."
            )
        if findings.rivals:
            ranks = ", ".join(str(place + 1) for place in findings.rivals)
            notes.append(
                f"The data cannot separate the best formula from number {ranks}: "
                "data from other starts or inputs would help."
            )
        if findings.repeats > 1.5:
            notes.append(
                "Successive residuals are correlated, so every formula misses some pattern. "
                f"{findings.repeats:.1f} of them count as one in the criterion and the intervals."
            )
        if findings.segmented:
            notes.append(
                "No single run can follow the data, so the formulas were fitted in linked "
                "segments. The errors are those of the segments."
            )
        if findings.trajectories < len(data):
            notes.append(
                f"The search used {findings.trajectories} of the {len(data)} trajectories."
            )
        return notes

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of `discovered.json`."""
        try:
            equations = self[0].equations
        except InputError:
            equations = None
        fields = (
            "text",
            "form",
            "latex",
            "constants",
            "intervals",
            "parameters",
            "criterion",
            "rmse",
        )
        return {
            "format": FORMAT,
            "verdict": self.verdict,
            "equations": equations and {state: str(rate) for state, rate in equations.items()},
            "notes": self.notes,
            "candidates": [
                {field: getattr(each, field) for field in fields}
                | {"sympy": {name: str(formula) for name, formula in each.sympy.items()}}
                for each in self
            ],
            "refitted": self._source.findings.refits,
            "seconds": self._seconds,
        }

    def to_frame(self) -> pd.DataFrame:
        """A row for each candidate, and a column for each formula."""
        rows = [
            {"criterion": each.criterion, "rmse": each.rmse, "constants": len(each.constants)}
            | each.text
            for each in self
        ]
        return pd.DataFrame(rows, index=pd.RangeIndex(1, len(self) + 1, name="rank"))

    def save(self, path: "str | os.PathLike[str]", *, overwrite: bool = False) -> Path:
        """Write `discovered.json` to a folder, and `discovered.yaml` with its data."""
        path = Path(path)
        check_folder(path, overwrite)
        files: dict[str, folder.Content] = {FACTS: folder.to_json(self.summary)}
        try:
            files[CONFIG] = self[0].config
        except InputError as error:
            warnings.warn(f"There is no {CONFIG}. {error}", UdeWarning, stacklevel=2)
        for name, content in self._data_files().items() if CONFIG in files else ():
            if not os.path.lexists(path / name):
                files[name] = content
            elif read_bytes(path / name) != content:
                raise InputError(f"{path / name} holds other data.\nChoose another folder.")
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{path}: cannot write here: {error.strerror}.") from None
        folder.write_files(path, files, stale=(CONFIG,) * (CONFIG not in files))
        return path

    def _data_files(self) -> dict[str, bytes]:
        outcome, text = self._source.outcome, io.StringIO()
        if outcome.origin is not None:
            return outcome.origin.tables
        data = outcome.data
        columns = [*frames.named(data.columns, data.ys), *frames.covariate_columns(data)]
        frames.write_csv(frames.long_frame(data, columns, **outcome.axes), text)
        return {TABLE: text.getvalue().encode()}

    def _tables(self) -> list[TextTable]:
        shown = [(i, each) for i, each in enumerate(self, 1) if i <= _SHOWN or not each.constants]
        ranking = [
            (
                str(i),
                f"{each.criterion:.1f}",
                number(each.rmse, 4),
                _line(each.text) if each.constants else "no term",
            )
            for i, each in shown
        ]
        best = self[0]
        constants = [
            (
                name,
                number(best.constants[name]),
                " to ".join(number(end, 4) for end in ends or ()) or "undetermined",
            )
            for name, ends in best.intervals.items()
        ]
        tables = [
            TextTable((f"constant in {_line(best.form)}", "estimate", "95 % interval"), constants),
            TextTable(("rank", "criterion", "RMSE", "formula"), ranking),
        ]
        return [table for table in tables if table.rows]


def _line(formulas: dict[str, str]) -> str:
    return ";  ".join(formulas.values())


def check_folder(path: Path, overwrite: bool) -> None:
    if os.path.lexists(path) and not path.is_dir():
        raise InputError(f"{path} is a file.\nName a folder.")
    for name in () if overwrite else (CONFIG, FACTS):
        if os.path.lexists(path / name):
            fix = "Replace it with --overwrite (overwrite=True), or choose another folder."
            raise InputError(f"{path / name} exists.\n{fix}")
