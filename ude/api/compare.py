"""`compare`: several fits side by side."""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from ude.api.load import load, stored_view
from ude.api.result import Result, view_of
from ude.core.errors import InputError
from ude.data.frames import write_csv
from ude.report import page, table, verdict
from ude.report.standings import Standings
from ude.report.view import View
from ude.runs import folder

Run = Result | str | os.PathLike[str]
Runs = Run | Iterable[Run] | Mapping[str, Run]
_SEARCHED = "Its form came from a search, which its criteria and its time do not allow for."


class Comparison:
    """What `ude.compare` returns. Printing it shows the table, and what follows from it."""

    def __init__(self, views: Mapping[str, View]) -> None:
        self._standings = Standings(views)

    def __repr__(self) -> str:
        cells = table.table(self._standings)
        legend = [f"*: {table.LEGEND}"] * cells.marks
        return "\n\n".join([cells.as_text(), *legend, *self.notes])

    def _repr_html_(self) -> str:
        cells = table.table(self._standings)
        notes = [f"Bold: {table.LEGEND}"] * cells.marks + self.notes
        return page.in_notebook(page.side_by_side(cells), *map(page.paragraph, notes))

    @property
    def best(self) -> str | None:
        """The name of the fit that is ranked first. None if the fits have no measure in common."""
        ranked = self._standings.ranking()[1]
        return ranked[0].name if ranked else None

    @property
    def notes(self) -> list[str]:
        """What the comparison shows, and then what limits it, as sentences."""
        return [*verdict.findings(self._standings), *verdict.cautions(self._standings)]

    @property
    def scores(self) -> pd.DataFrame:
        """Each fit's error in each column of the training and the test data."""
        return table.by_column(self._standings)

    def to_frame(self) -> pd.DataFrame:
        """One row for each fit: errors, criteria, time, and estimates with their intervals.

        | Column | Holds |
        | --- | --- |
        | `rank`, `loss`, `compile_seconds`, `fit_seconds` | |
        | `train_rmse`, `train_scaled_rmse`, `train_points`, `train_failed` | Likewise `test_`. |
        | `train_set`, `test_set` | A number that is equal for equal data. |
        | `held_out_rmse`, `cross_validation_rmse` | Never ranked. The first is optimistic. |
        | `parameters` | Every estimate, weight, and start that is copied from an observation. |
        | `effective_parameters` | Each counts 1 - penalty's precision * posterior variance. |
        | `log_likelihood`, `aic`, `aicc`, `bic` | Of the training data. |
        | `NAME`, `NAME_lower`, `NAME_upper` | Over ids, the typical or the median value. |

        An error is empty if a trajectory failed. It leaves out measurements of steady states.
        """
        return table.frame(self._standings)

    def save(self, path: "str | os.PathLike[str]", *, overwrite: bool = False) -> Path:
        """Write the page to a .html file, the table to a .csv file, or both into a folder."""
        files = targets(Path(path), overwrite)
        contents = {file.name: self._content(file.suffix.lower()) for file in files}
        try:
            files[0].parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{path}: cannot write here: {error.strerror}.") from None
        folder.write_files(files[0].parent, contents)
        return files[0]

    def _content(self, suffix: str) -> folder.Content:
        if suffix == ".csv":
            return lambda file: write_csv(self.to_frame().reset_index(), file)
        # Matplotlib is slow to import, and a table does not need it.
        from ude.report.pages import comparison_page

        return comparison_page(self._standings)


def compare(fits: Runs) -> Comparison:
    """Set fits side by side. They are ranked only by a measure that is fair to all of them.

    Args:
        fits: Results or run folders, in a list or, to name them, in a dict. A folder is read
            without running its model, so one with Python code needs nothing more.
    """
    return Comparison(views_of(fits))


def standings_of(fits: "Runs | Comparison") -> Standings:
    return fits._standings if isinstance(fits, Comparison) else Standings(views_of(fits))


def views_of(fits: "Runs | Comparison") -> dict[str, View]:
    if isinstance(fits, Comparison):
        return {entry.name: entry.view for entry in fits._standings.entries}
    if isinstance(fits, Mapping):
        names, views = list(map(str, fits)), list(map(_view, fits.values()))
    else:
        one = isinstance(fits, str) or hasattr(fits, "result") or not isinstance(fits, Iterable)
        given: list[Any] = [fits] if one else list(fits)  # pyright: ignore[reportArgumentType]
        views = list(map(_view, given))
        taken = Counter(view.name for view in views)
        names = [
            os.path.normpath(run) if taken[view.name] > 1 and _is_path(run) else view.name
            for run, view in zip(given, views, strict=True)
        ]
    if not views:
        raise InputError("There are no fits to compare.\nGive a list of results or run folders.")
    found: dict[str, View] = {}
    for name, view in zip(names, views, strict=True):
        numbered = (f"{name} ({n})" if n > 1 else name for n in range(1, len(views) + 1))
        found[next(each for each in numbered if each not in found)] = view
    return found


def _is_path(run: Any) -> bool:
    return isinstance(run, str | os.PathLike)


def _view(run: Any) -> View:
    if _is_path(run):
        path = Path(run)
        return stored_view(path) or dataclasses.replace(
            view_of(load(path)), name=path.resolve().name
        )
    if isinstance(run, Result):
        return view_of(run)
    if isinstance(result := getattr(run, "result", None), Result):
        view = view_of(result)
        summary = view.summary | {"notes": [*view.summary["notes"], _SEARCHED]}
        return dataclasses.replace(view, name="discovered", summary=summary)
    raise InputError(
        f"A {type(run).__name__} is not a fit.\nGive what ude.fit, ude.train or ude.load returned, "
        "or the path of a run folder."
    )


def targets(path: Path, overwrite: bool) -> list[Path]:
    """The files that saving to `path` writes."""
    if path.suffix.lower() in (".html", ".htm", ".csv"):
        files = [path]
    elif path.is_dir() or not (path.suffix[1:2].isalpha() or os.path.lexists(path)):
        files = [path / "comparison.html", path / "comparison.csv"]
    else:
        raise InputError(f"{path}: name a .html file, a .csv file, or a folder for both.")
    for file in files:
        if file.is_dir():
            raise InputError(f"{file} is a folder.\nChoose another name.")
        if os.path.lexists(file) and not overwrite:
            fix = "Choose another name, or replace it with --overwrite (overwrite=True)."
            raise InputError(f"{file} exists.\n{fix}")
    return files
