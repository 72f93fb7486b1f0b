"""The tables and plots of a posterior's draws and of profile likelihoods.

Both read what a run folder keeps of them: plain facts, as JSON holds them.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ude.report import figures, page
from ude.runs import folder
from ude.runs.summary import posterior_table, profile_table

_ABOUT = {
    "Posterior": "The draws of each chain. Chains that have met lie on each other.",
    "Profile likelihoods": (
        "The loss in log-likelihood at the best fit with each value held. The 95 % interval lies "
        "below the dashed line."
    ),
}


def posterior(ax: Axes, name: str, facts: dict[str, Any]) -> None:
    edges = np.array(facts["edges"])
    for k, counts in enumerate(facts["counts"]):
        ax.stairs(counts, edges, color=figures.colour(k), lw=1.2)
    ax.axvspan(*facts["interval"], color=figures.SHADE, lw=0, zorder=0)
    figures.label(ax, name, "", "draws")


def profile(ax: Axes, name: str, facts: dict[str, Any], threshold: float) -> None:
    values, losses, branches = (np.array(facts[key]) for key in ("values", "losses", "branches"))
    for k in np.unique(branches):
        ax.plot(values[branches == k], losses[branches == k], ".-", **_style(k))
    ax.axhline(threshold, color=figures.FAINT, lw=0.9, ls=(0, (4, 3)))
    figures.label(ax, name, "", "loss in log-likelihood")
    if 0 < 30 * values.min() < values.max():
        ax.set_xscale("log")
    ax.set_ylim(-0.1, 2 * threshold)


def _style(k: int) -> dict[str, Any]:
    return {"color": figures.colour(int(k)), "lw": 1.5, "ms": 5}


def _section(title: str, facts: dict[str, Any], table: Any, draw: Any) -> str:
    drawings = [partial(draw, name=k, facts=v) for k, v in facts["parameters"].items()]
    return page.section(
        title,
        *(page.paragraph(note, "caution") for note in facts["notes"]),
        page.tables(table(facts)),
        page.paragraph(_ABOUT[title], "aside"),
        figures.plots(drawings[: figures.MOST_PLOTS], 2.3),
    )


def sections(path: Path, fresh: dict[str, Any]) -> list[str]:
    """Of the results in a run folder, and of `fresh` ones that are to replace them, by file."""
    kept = (name for name in (folder.POSTERIOR, folder.PROFILES) if name not in fresh)
    facts = {name: folder.read_json(path / name) for name in kept if (path / name).is_file()}
    facts, found = facts | fresh, []
    if drawn := facts.get(folder.POSTERIOR):
        found.append(_section("Posterior", drawn, posterior_table, posterior))
    if walked := facts.get(folder.PROFILES):
        draw = partial(profile, threshold=walked["threshold"])
        found.append(_section("Profile likelihoods", walked, profile_table, draw))
    return found
