"""`summary.json`, and the same facts as rows for people to read."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ude.fitting.likelihoods import likelihood_of
from ude.fitting.results.record import MOST_COLUMNS, Fit
from ude.fitting.results.store import dump_score
from ude.runs.folder import FORMAT

_MOST_IDS = 12


def summarise(fit: Fit, order: Sequence[str] = ()) -> dict[str, Any]:
    """`order` lists names as the user wrote them."""

    def ordered(values: dict[str, Any]) -> dict[str, Any]:
        # An initial value that another depends on is fitted as the parameter "x(0)".
        values = {name.removesuffix("(0)") if order else name: v for name, v in values.items()}
        return {name: values[name] for name in order if name in values} | values

    starts = {k: v for k, v in fit.parameters.items() if order and k.endswith("(0)")}
    return {
        "format": FORMAT,
        "engine": fit.engine,
        "device": fit.device,
        "parameters": ordered({k: v for k, v in fit.parameters.items() if k not in starts}),
        "initial": ordered(fit.initial | starts),
        "train": dump_score(fit.train),
        "test": dump_score(fit.test),
        "failed_trajectories": fit.train.failed + (fit.test.failed if fit.test else 0),
        "seconds": fit.seconds,
        "intervals": ordered(fit.intervals),
        "population": ordered(fit.population),
        "noise": fit.noise,
        "observations": fit.observations,
        "log_likelihood": fit.log_likelihood,
        "other_optima": fit.other_optima,
        "baselines": {name: dump_score(value) for name, value in fit.baselines.items()},
        "held_out": {name: dump_score(value) for name, value in fit.held_out.items()},
        "has_physics": fit.has_physics,
        "notes": list(fit.notes),
        "loss": fit.loss,
        "seed": fit.seed,
        "weight_decay": fit.weight_decay,
        "method": fit.method,
        "reason": fit.reason,
        "stopped": fit.stopped,
    }


class TextTable(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def number(value: Any, digits: int = 6) -> str:
    if isinstance(value, list):
        shown = ", ".join(number(v, 4) for v in value[:6])
        return f"[{shown}{', ...' if len(value) > 6 else ''}]"
    return "-" if value is None else f"{value:.{digits}g}"


def estimates(summary: dict[str, Any]) -> TextTable:
    def interval(ends: Any) -> str:
        if not summary["intervals"]:
            return "-"
        if not isinstance(ends, list) or ends == [None, None]:
            return "undetermined"
        if len(ends) != 2 or isinstance(ends[0], list):
            return "see summary.json"
        return _ends(ends)

    def rows(label: str, name: str, value: Any) -> Iterator[tuple[str, str, str]]:
        ends = summary["intervals"].get(name)
        if pooled := summary["population"].get(name):
            yield (
                f"{label}, typical",
                number(pooled["typical"]),
                interval(pooled.get("interval")) if "interval" in pooled else "",
            )
            ends_of_sd = interval(pooled["sd_interval"]) if "sd_interval" in pooled else ""
            yield f"{label}, sd between ids", number(pooled["sd"], 3), ends_of_sd
            for other, each in pooled.get("correlations", {}).items():
                if other >= name:
                    text = number(each["estimate"], 3), interval(each["interval"])
                    yield f"{label}, correlation with {other}", *text
            if "shrinkage" in pooled:
                yield f"{label}, shrinkage", number(pooled["shrinkage"], 2), ""
        if not isinstance(value, dict):
            yield label, number(value), interval(ends)
        elif len(value) > _MOST_IDS:
            yield f"{label}, {len(value)} ids", "see summary.json", ""
        else:
            for id, own in value.items():
                yield f"{label} [{id}]", number(own), interval((ends or {}).get(id))

    found = [row for k, v in summary["parameters"].items() for row in rows(k, k, v)]
    found += [row for k, v in summary["initial"].items() for row in rows(f"{k}(0)", k, v)]
    observations = summary.get("observations") or {}
    for column, each in observations.items():
        for key in each.keys() & {"sd", "size"}:
            label = f"noise of {column}, {each['distribution']} {key}"
            found.append((label, number(each[key], 4), interval(each["interval"])))
    if not observations and len(noise := summary.get("noise") or {}) <= _MOST_IDS:
        unit = " of logs" * bool(likelihood_of(summary["loss"]).log)
        found += [(f"noise of {column}, sd{unit}", number(x, 4), "") for column, x in noise.items()]
    return TextTable(("unknown", "estimate", "95 % interval"), found)


def scores(summary: dict[str, Any]) -> TextTable:
    names = {"model": "", "physics": ", physics alone", "naive": ", naive forecast"}
    found = [("training", summary["train"])]
    found += [(f"held out{names.get(k, f', {k}')}", v) for k, v in summary["held_out"].items()]
    found += [("test", summary["test"])]
    found += [(f"test{names.get(k, f', {k}')}", v) for k, v in summary["baselines"].items()]
    if not summary.get("has_physics", True):
        found = [(label, score) for label, score in found if not label.endswith(names["physics"])]
    unit = " of logs" if likelihood_of(summary["loss"]).log else ""
    columns = list((summary["train"] or {}).get("columns") or ())
    if 1 < len(columns) <= MOST_COLUMNS and not unit:
        # One error of them all would mix their units.
        rows = [
            (k, *(number(v.get("columns", {}).get(name), 4) for name in columns), _points(v))
            for k, v in found
            if v
        ]
        return TextTable(("data", *(f"RMSE of {name}" for name in columns), "points"), rows)
    return TextTable(
        ("data", f"RMSE{unit}", f"SSE{unit}", "points"),
        [(k, number(v["rmse"], 4), number(v["sse"], 7), _points(v)) for k, v in found if v],
    )


def _points(score: dict[str, Any]) -> str:
    failed = f" ({score['failed']} trajectories failed)" if score["failed"] else ""
    return f"{score['points']}{failed}"


def likelihood(summary: dict[str, Any]) -> TextTable:
    """For a PEtab problem, observation models and populations."""
    if (own := summary.get("log_likelihood")) is not None:
        name = "marginal " * bool(summary["population"]) + "log-likelihood"
        return TextTable((name,), [(number(own, 7),)])
    names = {"nll": "negative log-likelihood", "chi2": "chi2", "objective": "objective"}
    train = summary["train"]
    rows = [tuple(number(train[key], 9) for key in names)] if "nll" in train else []
    return TextTable(tuple(names.values()), rows)


def folds(summary: dict[str, Any]) -> TextTable:
    found = summary["cross_validation"] or {"by": "", "folds": []}
    columns = {
        "rmse": "RMSE",
        "physics": "physics alone",
        "naive": "naive forecast",
        "failed": "failed",
    }
    columns = {k: v for k, v in columns.items() if any(fold.get(k) for fold in found["folds"])}
    columns = {
        k: v for k, v in columns.items() if k != "physics" or summary.get("has_physics", True)
    }
    rows = [
        (str(i), *(number(fold.get(k), 4) for k in columns))
        for i, fold in enumerate(found["folds"], 1)
    ]
    return TextTable((f"fold, by {found['by']}", *columns.values()), rows)


def _ends(ends: list[float | None]) -> str:
    return " to ".join("no bound" if end is None else number(end, 4) for end in ends)


def posterior_table(facts: dict[str, Any]) -> TextTable:
    rows = [
        (
            name,
            number(x["median"], 4),
            _ends(x["interval"]),
            number(x["r_hat"], 4),
            f"{x['ess'] or 0:.0f}",
        )
        for name, x in facts["parameters"].items()
    ]
    return TextTable(("unknown", "median", "95 % interval", "R-hat", "effective draws"), rows)


def profile_table(facts: dict[str, Any]) -> TextTable:
    each = facts["parameters"].items()
    rows = [(name, number(x["estimate"]), _ends(x["interval"])) for name, x in each]
    return TextTable(("unknown", "estimate", "95 % interval"), rows)


def tables(summary: dict[str, Any]) -> list[TextTable]:
    each = (estimates(summary), scores(summary), likelihood(summary), folds(summary))
    return [rows for rows in each if rows.rows]


def headline(summary: dict[str, Any]) -> str:
    seconds = summary["seconds"]
    where = f" on the {summary['engine']} engine ({summary['device']}, {summary['method']})"
    return (
        f"{'Stopped early' if summary['stopped'] else 'Fitted'}{where * bool(summary['engine'])}: "
        f"{seconds['compile']:.1f} s compiling, {seconds['fit']:.1f} s fitting."
    )


def as_text(summary: dict[str, Any]) -> str:
    return "\n\n".join([headline(summary), *map(str, tables(summary)), *summary["notes"]])
