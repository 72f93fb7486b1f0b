"""The two pages: the report of one fit, and a comparison of several."""

from collections.abc import Iterator, Sequence
from functools import partial

from ude.report import figures, page, plots, verdict
from ude.report.figures import MOST_PLOTS, Drawing
from ude.report.figures import plots as grid
from ude.report.plots import Views
from ude.report.standings import Standings
from ude.report.table import LEGEND, table
from ude.report.view import View
from ude.runs import summary as words


def fit_page(view: View, further: Sequence[str] = ()) -> str:
    summary, views = view.summary, {view.name: view}
    notes = (
        page.paragraph(note, "finding" if verdict.is_baseline(note) else "caution")
        for note in summary["notes"]
    )
    stages = page.paragraph("The stages of the fit. Losses compare within a stage only.", "aside")
    losses = figures.plots([partial(plots.loss, history=view.history)]) if view.history else ""
    config = page.folded("config.yaml", view.config, shut=False)
    return page.page(
        view.name,
        [
            page.paragraph(words.headline(summary), "aside"),
            *notes,
            page.section("Results", page.tables(*words.tables(summary))),
            forecasts(views),
            terms(views),
            residuals(views),
            population(view),
            *further,
            page.section("Training", page.beside(config, losses and stages + losses)),
        ],
    )


def comparison_page(standings: Standings) -> str:
    views = {entry.name: entry.view for entry in standings.entries}
    cells = page.side_by_side(table(standings), [figures.colour(i) for i in range(len(views))])
    height = max(2.9, 1 + 0.38 * len(views))
    errors = figures.plots([partial(plots.errors, standings=standings)], height)
    about = page.paragraph(f"Bold: {LEGEND}", "aside") + page.paragraph(_TERMS, "aside")
    return page.page(
        f"Comparison of {len(views)} fit{'s' * (len(views) > 1)}",
        [
            *(page.paragraph(text, "finding") for text in verdict.findings(standings)),
            *(page.paragraph(text, "caution") for text in verdict.cautions(standings)),
            page.section("Scores", page.beside(cells, errors + about)),
            forecasts(views),
            terms(views),
            residuals(views),
            page.section("Models", *(page.folded(name, v.config) for name, v in views.items())),
        ],
    )


_TERMS = (
    "Effective parameters count each value as far as the data, and not a penalty, set it. AICc and "
    "BIC charge for them, and see only the training data. Lower is better."
)


def _columns(views: Views) -> list[str]:
    return list(dict.fromkeys(column for view in views.values() for column in view.columns))


def _limited(drawings: list[Drawing]) -> list[str]:
    cut = f"The first {MOST_PLOTS} of {len(drawings)} plots. The ude.plot_ functions draw any."
    return [
        page.paragraph(cut, "aside") * (len(drawings) > MOST_PLOTS),
        grid(drawings[:MOST_PLOTS]),
    ]


def forecasts(views: Views) -> str:
    columns = _columns(views)
    hidden = dict.fromkeys(s for view in views.values() for s in view.hidden if s not in columns)
    each = (view.shown().items() for view in views.values())
    paths = list(dict.fromkeys((split, id) for shown in each for split, ids in shown for id in ids))
    panels = [(*path, name) for path in paths for name in columns]
    # Hidden states have no data to be checked against, so a trajectory or two will do.
    others = [(*path, name) for path in paths[: 2 if len(paths) == 2 else 1] for name in hidden]
    panels += others[: max(MOST_PLOTS - len(panels), 0)]
    drawings: list[Drawing] = [
        partial(plots.forecast, views=views, split=split, id=id, column=name)
        for split, id, name in panels
        if any(plots.holds(view, split, id, name) for view in views.values())
    ]
    total = {id for view in views.values() for split in view.splits.values() for id in split.ids}
    drawn = len({id for _, id in paths})
    about = "One free run from the start of each trajectory."
    if len(views) > 1:
        about += " Shading is a fit's 95 % band, where it has one."
    splits = (split for view in views.values() for split in view.splits.values())
    if any(split.sides is not None and split.sides.any() for split in splits):
        about += " A triangle is a censored value, and points to where it lies."
    if drawn < len(total):
        about += f" These are {drawn} of {len(total):,} trajectories."
    return page.section("Fit and forecast", page.paragraph(about, "aside"), *_limited(drawings))


def _term_drawings(views: Views) -> Iterator[Drawing]:
    several, curves = len(views) > 1, {}
    for i, (name, view) in enumerate(views.items()):
        for term in view.terms:
            title = f"{name}: {term.name}" if several else term.name
            if len(term.labels) == 1:
                # The same function of the same input, in several fits, is one plot.
                drawn = i, name if several else None, term
                curves.setdefault((term.name, *term.labels), []).append(drawn)
            elif len(term.labels) == 2:
                yield partial(plots.over_plane, term=term, title=title)
            else:
                alone = [(i, None, term._replace(name=title))]
                for label in term.swept:
                    yield partial(plots.against_input, terms=alone, label=label)
    for (_, label), terms in curves.items():
        yield partial(plots.against_input, terms=terms, label=label)


def terms(views: Views) -> str:
    if not (drawings := list(_term_drawings(views))):
        return ""
    about = (
        "Each network in the region that the fitted paths visited. Where it is marked as "
        "extrapolated, the data say nothing about it."
    )
    cautions = (
        page.paragraph(f'"{name}": ' * (len(views) > 1) + text, "caution")
        for name, view in views.items()
        if (text := verdict.extrapolation(view))
    )
    return page.section(
        "Learned terms", page.paragraph(about, "aside"), *cautions, *_limited(drawings)
    )


def residuals(views: Views) -> str:
    columns = _columns(views)
    # The times of many trajectories overlap, and then the prediction shows a pattern better.
    many = any(len(view.splits["train"].ids) > 1 for view in views.values())
    axes = ["time", "predicted"] if len(columns) == 1 else ["predicted" if many else "time"]
    drawings: list[Drawing] = [
        partial(plots.residuals, views=views, column=column, against=axis, scaled=True)
        for column in columns
        for axis in axes
    ]
    about = "A model that misses nothing leaves no pattern here."
    return page.section("Residuals", page.paragraph(about, "aside"), *_limited(drawings))


def population(view: View) -> str:
    if view.check is None:
        return ""
    kinds = plots.predictive_check, plots.weighted_residuals
    drawings: list[Drawing] = [partial(k, view=view, column=c) for c in view.columns for k in kinds]
    about = (
        "The visual predictive check: if the model is right, each observed line lies within its "
        "band. The weighted residuals are then standard normal."
    )
    return page.section("Population", page.paragraph(about, "aside"), *_limited(drawings))
