"""The two pages: the report of one fit, and a comparison of several."""

from functools import partial

from ude.report import figures, page, plots, sections, style, verdict
from ude.report.standings import Standings
from ude.report.table import LEGEND, table
from ude.report.view import View
from ude.runs import summary as words


def fit_page(view: View) -> str:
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
            sections.forecasts(views),
            sections.terms(views),
            sections.residuals(views),
            page.section("Training", page.beside(config, losses and stages + losses)),
        ],
    )


def comparison_page(standings: Standings) -> str:
    views = {entry.name: entry.view for entry in standings.entries}
    cells = page.side_by_side(table(standings), [style.colour(i) for i in range(len(views))])
    height = max(2.9, 1 + 0.38 * len(views))
    errors = figures.plots([partial(plots.errors, standings=standings)], height)
    about = page.paragraph(f"Bold: {LEGEND}", "aside") + page.paragraph(_TERMS, "aside")
    return page.page(
        f"Comparison of {len(views)} fit{'s' * (len(views) > 1)}",
        [
            *(page.paragraph(text, "finding") for text in verdict.findings(standings)),
            *(page.paragraph(text, "caution") for text in verdict.cautions(standings)),
            page.section("Scores", page.beside(cells, errors + about)),
            sections.forecasts(views),
            sections.terms(views),
            sections.residuals(views),
            page.section("Models", *(page.folded(name, v.config) for name, v in views.items())),
        ],
    )


_TERMS = (
    "Effective parameters count each value as far as the data, and not a penalty, set it. AICc and "
    "BIC charge for them, and see only the training data. Lower is better."
)
