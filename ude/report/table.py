"""A comparison's table: as a DataFrame, and as cells for people to read."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ude.report.standings import Entry, Standings, rms
from ude.runs.summary import TextTable, number

LEGEND = "the best of the fits that can be compared in that row."
_MOST_ESTIMATES = 60


class Cell(NamedTuple):
    text: str
    detail: str = ""
    best: bool = False

    def __str__(self) -> str:
        return self.text + " *" * self.best + f" ({self.detail})" * bool(self.detail)


class ComparisonTable(NamedTuple):
    """One column for each fit, and rows under headings."""

    names: list[str]
    parts: dict[str, list[tuple[str, list[Cell]]]]

    @property
    def marks(self) -> bool:
        return any(cell.best for part in self.parts.values() for _, row in part for cell in row)

    def as_text(self, width: int = 100) -> str:
        """In several blocks if the fits do not go side by side."""
        rows = [(label, *map(str, cells)) for part in self.parts.values() for label, cells in part]
        columns = list(zip(("", *self.names), *rows, strict=True))
        sizes, blocks = [max(map(len, column)) + 2 for column in columns], [[0]]
        for i in range(1, len(columns)):
            if len(blocks[-1]) > 1 and sum(sizes[j] for j in blocks[-1]) + sizes[i] > width + 2:
                blocks.append([0])
            blocks[-1].append(i)
        each = (list(zip(*(columns[j] for j in block), strict=True)) for block in blocks)
        return "\n\n".join(str(TextTable(lines[0], lines[1:])) for lines in each)


def _own_scale(standings: Standings, entry: Entry, scores: list[Any]) -> float:
    """The RMSE over scores that the fit stored, if they are whole and on the table's scale."""
    usable = all(score and score["rmse"] is not None and not score["failed"] for score in scores)
    if not scores or not usable or entry.view.log != standings.log:
        return math.nan
    squares, points = zip(*((s["rmse"] ** 2, s["points"]) for s in scores), strict=True)
    return math.sqrt(np.average(squares, weights=points))


def _record(standings: Standings, entry: Entry) -> dict[str, Any]:
    ranked, summary, size = standings.ranking()[1], entry.view.summary, entry.view.size
    found = {"rank": ranked.index(entry) + 1 if ranked else None, "loss": entry.loss}
    for split in ("train", "test"):
        errors = entry.errors.get(split)
        found |= {
            f"{split}_set": entry.samples[split].group + 1 if errors else None,
            f"{split}_points": errors.points if errors else None,
            f"{split}_failed": errors.failed if errors else None,
            f"{split}_rmse": errors.rmse if errors else math.nan,
            f"{split}_scaled_rmse": errors.scaled if errors else math.nan,
        }
    folds = (summary.get("cross_validation") or {}).get("folds", [])
    return found | {
        "held_out_rmse": _own_scale(standings, entry, [summary["held_out"].get("model")]),
        "cross_validation_rmse": _own_scale(standings, entry, folds),
        "parameters": size.total,
        "effective_parameters": math.nan if size.effective is None else size.effective,
        **{key: getattr(entry.criteria, key) for key in ("log_likelihood", "aic", "aicc", "bic")},
        **{f"{key}_seconds": summary["seconds"][key] for key in ("compile", "fit")},
    }


def _shared_estimates(entry: Entry) -> dict[str, tuple[float, float, float]]:
    """Values that all trajectories share, and the typical or median ones of those that do not."""
    found, frame = {}, estimates(entry.view.summary)
    pooled = set(frame["name"][frame["kind"] == "typical"])
    for (name, kind), rows in frame.groupby(["name", "kind"], sort=False):  # pyright: ignore[reportGeneralTypeIssues]
        if kind in ("shared", "typical", "noise", "correlation"):
            found[name] = tuple(rows[["estimate", "lower", "upper"]].iloc[0])
        elif kind == "sd":
            found[f"{name}, sd between ids"] = tuple(rows[["estimate", "lower", "upper"]].iloc[0])
        elif name not in pooled:
            found[f"{name}, median of ids"] = rows["estimate"].median(), math.nan, math.nan
    return found


def frame(standings: Standings) -> pd.DataFrame:
    entries = standings.entries
    table = pd.DataFrame([_record(standings, entry) for entry in entries])
    counts = [c for c in table if c == "rank" or c.endswith(("_set", "_points", "_failed"))]
    columns: dict[Any, Any] = dict(table.astype(dict.fromkeys(counts, "Int64")).items())
    values = [_shared_estimates(entry) for entry in entries]
    for name in dict.fromkeys(name for each in values for name in each):
        for i, suffix in enumerate(("", "_lower", "_upper")):
            label = name + suffix
            while label in columns or label == "fit":
                label += "_"
            columns[label] = [each[name][i] if name in each else math.nan for each in values]
    return pd.DataFrame(columns).set_axis(pd.Index([e.name for e in entries], name="fit"))


def by_column(standings: Standings) -> pd.DataFrame:
    rows = [
        (
            entry.name,
            split,
            column,
            math.nan if errors.failed else rms(r),
            int(np.isfinite(r).sum()),
        )
        for entry in standings.entries
        for split, errors in entry.errors.items()
        for column, r in zip(entry.view.columns, errors.residuals.T, strict=True)
    ]
    return pd.DataFrame(rows, columns=pd.Index(["fit", "split", "column", "rmse", "points"]))


def table(standings: Standings) -> ComparisonTable:
    entries = standings.entries
    records = {entry: _record(standings, entry) for entry in entries}

    def row(label: str, key: str, form: str, groups: Any = (), when: Any = True) -> Iterator[Any]:
        """The least value in each of `groups` is marked. A row with no value is left out."""
        values = {e: r[key] for e, r in records.items() if not pd.isna(r[key])}
        best: list[Entry] = []
        for group in ([e for e in group if e in values] for group in groups):
            if len(group) > 1:
                best += [e for e in group if values[e] == min(values[other] for other in group)]
        if values and when:
            texts = (format(values[e], form) if e in values else "-" for e in entries)
            yield label, [Cell(t, best=e in best) for t, e in zip(texts, entries, strict=True)]

    def errors(split: str, word: str) -> Iterator[Any]:
        whole = standings.groups(split)
        failed = any(record[f"{split}_failed"] for record in records.values())
        yield from row(f"{word} data set", f"{split}_set", "d", when=len(whole) > 1)
        yield from row(f"{word} points", f"{split}_points", ",d")
        yield from row(f"{word} trajectories failed", f"{split}_failed", ",d", when=failed)
        yield from row(f"{word} RMSE{unit}", f"{split}_rmse", ".4g", whole)
        yield from row(
            f"{word} RMSE, scaled", f"{split}_scaled_rmse", ".4g", whole, standings.scaled
        )

    unit, ranked = " of logs" * standings.log, standings.by_criterion
    tested = all("test" in entry.errors for entry in entries)
    parts = {
        "": [*row(f"rank, by {standings.ranking()[0]}", "rank", "d"), *row("loss", "loss", "s")],
        "Error": [
            *errors("train", "training"),
            *errors("test", "test"),
            *row(f"held-out RMSE{unit}, optimistic", "held_out_rmse", ".4g", when=not tested),
            *row(f"cross-validated RMSE{unit}", "cross_validation_rmse", ".4g"),
        ],
        "Size and criteria": [
            *row("parameters", "parameters", ",d"),
            *row("effective parameters", "effective_parameters", ",.1f"),
            *row("AICc", "aicc", ",.1f", ranked("aicc")),
            *row("BIC", "bic", ",.1f", ranked("bic")),
        ],
        "Time": [
            *row("seconds compiling", "compile_seconds", ",.1f"),
            *row("seconds fitting", "fit_seconds", ",.1f"),
        ],
        "Estimates, with 95 % intervals": list(_estimate_rows(entries)),
    }
    return ComparisonTable([entry.name for entry in entries], parts)


def _estimate_rows(entries: list[Entry]) -> Iterator[tuple[str, list[Cell]]]:
    def cell(value: float, lower: float, upper: float) -> Cell:
        known = not (math.isnan(lower) or math.isnan(upper))
        return Cell(number(value, 4), f"{lower:.4g} to {upper:.4g}" * known)

    values = [_shared_estimates(entry) for entry in entries]
    names = dict.fromkeys(name for each in values for name in each)
    for name in sorted(names, key=lambda name: "(0)" in name)[:_MOST_ESTIMATES]:
        yield name, [cell(*each[name]) if name in each else Cell("-") for each in values]
    if len(names) > _MOST_ESTIMATES:
        yield f"and {len(names) - _MOST_ESTIMATES} more", [Cell("") for _ in values]


def estimates(summary: dict[str, Any]) -> pd.DataFrame:
    def rows(name: str, kind: str, id: str | None, value: Any, ends: Any) -> Iterator[tuple]:
        if not isinstance(value, list):
            yield name, kind, id, value, *(ends or (None, None))
            return
        for i, part in enumerate(value):
            yield from rows(f"{name}[{i}]", kind, id, part, ends and ends[i])

    found = []
    for section, suffix in (("parameters", ""), ("initial", "(0)")):
        for name, value in summary[section].items():
            label, ends = name + suffix, summary["intervals"].get(name)
            if pooled := summary["population"].get(name):
                found += rows(label, "typical", None, pooled["typical"], pooled.get("interval"))
                found += rows(label, "sd", None, pooled["sd"], pooled.get("sd_interval"))
                for other, each in pooled.get("correlations", {}).items():
                    given = None, each["estimate"], each["interval"]
                    found += (
                        rows(f"{label}, {other}", "correlation", *given) if other >= name else ()
                    )
            if isinstance(value, dict):
                for id, own in value.items():
                    found += rows(label, "own", id, own, (ends or {}).get(id))
            else:
                found += rows(label, "shared", None, value, ends)
    for column, each in (summary.get("observations") or {}).items():
        for key in each.keys() & {"sd", "size"}:
            found += rows(f"{column}.{key}", "noise", None, each[key], each["interval"])
    numbers = ["estimate", "lower", "upper"]
    frame = pd.DataFrame(found, columns=pd.Index(["name", "kind", "id", *numbers]))
    return frame.astype(dict.fromkeys(numbers, np.float64))


def scores(summary: dict[str, Any]) -> pd.DataFrame:
    found = [("train", "model", summary["train"])]
    found += [("held_out", name, score) for name, score in summary["held_out"].items()]
    found += [("test", "model", summary["test"])]
    found += [("test", name, score) for name, score in summary["baselines"].items()]
    rows = [{"split": a, "forecast": b, **score} for a, b, score in found if score]
    for row in rows:
        row |= {f"rmse_{name}": error for name, error in row.pop("columns", {}).items()}
    frame = pd.DataFrame(rows)
    return frame.astype({"sse": np.float64, "rmse": np.float64})
