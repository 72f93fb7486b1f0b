"""`report.html`: the verdict, the estimates and the plots of one fit."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ude.data.dataset import Dataset
from ude.report import page, plots
from ude.runs import summary as words

_MOST_PLOTS = 24
_CURVE_POINTS = 400


class Split(NamedTuple):
    """The training or the test data, with the model's values at its rows."""

    name: str
    data: Dataset
    prediction: Any
    warmup: int


Predict = Callable[[Dataset, Split, np.ndarray], Any]
"""Predicts, with bands, for a Dataset made from some of a split's trajectories."""


def fit_page(
    title: str,
    summary: dict[str, Any],
    splits: Sequence[Split],
    predict: Predict,
    *,
    states: Sequence[str],
    history: Sequence[Any],
    terms: Iterable[tuple[Any, Sequence[str], Mapping[int, str]]],
    time: str,
    config: str,
) -> str:
    """`terms` holds each network's values along the fit, and its inputs' and outputs' names."""
    columns, total = splits[0].data.columns, len({id for s in splits for id in s.data.ids})
    panels = list(_panels(splits, predict, states))
    shown = len({id for id, _ in panels})
    parts = [
        page.paragraph(words.headline(summary)),
        *(page.paragraph(note, note=True) for note in summary["notes"]),
        page.section("Results", page.tables(*words.tables(summary))),
        page.section(
            "Fit",
            page.paragraph(f"{shown} of {total:,} trajectories.") if shown < total else "",
            page.plots(partial(plots.plot_fit, panel=panel, time=time) for _, panel in panels),
        ),
    ]
    drawings = [
        partial(plots.plot_term, term=term, output=o, input=i, labels=(label[:50], name))
        for term, inputs, outputs in terms
        for o, name in outputs.items()
        for i, label in enumerate(inputs)
    ]
    if drawings:
        about = "Each network along the fitted paths, with any 95 % band. Elsewhere it is a guess."
        parts.append(
            page.section("Learned terms", page.paragraph(about), page.plots(drawings[:_MOST_PLOTS]))
        )
    pairs = [
        (s.name, np.concatenate(s.prediction.columns), np.concatenate(s.data.ys)) for s in splits
    ]
    log = summary["loss"] in ("log", "lognormal")
    residuals = (
        partial(
            plots.plot_residuals,
            column=name,
            pairs={k: (p[:, c], y[:, c]) for k, p, y in pairs},
            log=log,
        )
        for c, name in enumerate(columns[:_MOST_PLOTS])
    )
    parts.append(page.section("Residuals", page.plots(residuals)))
    stages = plots.stages(history)
    stages = [lines for lines in stages if len(lines) > 1] or stages
    losses = (partial(plots.plot_loss, lines=lines) for lines in stages[-_MOST_PLOTS // 2 :])
    about = "One plot for each stage of the fit. Losses compare within a stage only."
    parts.append(page.section("Loss", page.paragraph(about), page.plots(losses)))
    return page.page(title, [*parts, page.section("Config", page.code(config))])


def _panels(
    splits: Sequence[Split], predict: Predict, states: Sequence[str]
) -> Iterator[tuple[str, plots.Panel]]:
    train, columns = splits[0], splits[0].data.columns
    hidden = [(i, name) for i, name in enumerate(states) if name not in columns][:6]
    continued = len(splits) > 1 and _continues(train.data, splits[1].data)
    own = splits[:1] if continued else splits
    most = max(_MOST_PLOTS // len(own) // len(columns), 1)
    for split in own:
        # Hidden states are shown while there is room; the scores' notes cover them in any case.
        extra = hidden if len(split.data) * (len(columns) + len(hidden)) <= _MOST_PLOTS else []
        rows = np.unique(np.linspace(0, len(split.data) - 1, min(most, len(split.data)), dtype=int))
        data, samples = split.data.take(rows), []
        for id, t, y in zip(data.ids, data.ts, data.ys, strict=True):
            samples.append({split.name: (t, y)})
            if continued and id in (test := splits[1].data).ids:
                samples[-1]["test"] = test.ts[test.ids.index(id)], test.ys[test.ids.index(id)]
        ends = [max(t[-1] for t, _ in each.values()) for each in samples]
        if not split.warmup:
            points = min(max(_CURVE_POINTS, 2 * max(map(len, data.ts))), 5 * _CURVE_POINTS)
            data = data.at([np.linspace(a, b, points) for a, b in zip(data.t0, ends, strict=True)])
        curves = predict(data, split, rows)
        for i, id in enumerate(data.ids):
            whose = ("" if data.single else f", {id}") + (", test" if split.name == "test" else "")
            keep = slice(None, None, len(data.ts[i]) // (5 * _CURVE_POINTS + 1) + 1)
            ts = data.ts[i][keep]
            for c, name in enumerate(columns[:_MOST_PLOTS]):
                band = curves.lower and (curves.lower[i][keep, c], curves.upper[i][keep, c])
                seen = {k: (t, y[:, c]) for k, (t, y) in samples[i].items()}
                yield id, plots.Panel(name + whose, ts, curves.columns[i][keep, c], band, seen)
            for s, name in extra:
                yield (
                    id,
                    plots.Panel(f"{name} (state){whose}", ts, curves.states[i][keep, s], None, {}),
                )


def _continues(train: Dataset, test: Dataset) -> bool:
    """Whether the test rows are the ends of the training trajectories."""
    rows = {id: i for i, id in enumerate(train.ids)}
    return all(
        id in rows and t0 == train.t0[rows[id]] and t[0] > train.ts[rows[id]][-1]
        for id, t0, t in zip(test.ids, test.t0, test.ts, strict=True)
    )
