"""Colours, and the few rules that all plots follow."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_COLOURS += ("#882255", "#999933", "#332288", "#8c564b")  # Only for many fits.
_LINES = ("-", "-.", ":")
DATA, FAINT, SHADE = "#2b2b2b", "#8c8c8c", "#80808020"
_MOST_POINTS = 3000


def colour(fit: int) -> str:
    return _COLOURS[fit % len(_COLOURS)]


def line(fit: int) -> dict[str, Any]:
    return {"color": colour(fit), "ls": _LINES[fit // len(_COLOURS) % len(_LINES)], "lw": 1.5}


def literal(text: str, most: int = 48) -> str:
    """Text that matplotlib draws as it stands: not as mathematics, and not as a hidden label."""
    text = "".join(c if c.isprintable() else " " for c in text)
    text = text if len(text) <= most else text[: most // 2] + "…" + text[1 - most // 2 :]
    return " " * text.startswith("_") + text.replace("$", r"\$")


def label(ax: Axes, title: str, x: str, y: str = "") -> None:
    ax.set(title=literal(title), xlabel=literal(x), ylabel=literal(y))
    ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))


def dots(
    ax: Axes,
    x: np.ndarray,
    y: np.ndarray,
    *,
    hollow: bool = False,
    crowd: int = 0,
    color: str = DATA,
    **style: Any,
) -> None:
    """They shrink as they, or the `crowd` that they are part of, grow in number."""
    seen = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    if not len(seen):
        return
    keep = np.sort(np.random.default_rng(0).permutation(seen)[:_MOST_POINTS])
    many = max(len(seen), crowd) > 200
    size: dict[str, Any]
    size = {"ms": 1.8, "alpha": 0.55, "rasterized": True} if many else {"ms": 3.8}
    face: dict[str, Any] = {"mfc": "none", "mew": 0.5 if many else 1.0} if hollow else {"mew": 0}
    size["ms"] *= 1.15 if hollow else 1
    ax.plot(x[keep], y[keep], "s" if hollow else "o", color=color, **(size | face | style))


def stay_near(ax: Axes, shown: np.ndarray) -> None:
    """A band or a curve that runs away would flatten everything else, so it is cut off."""
    shown = shown[np.isfinite(shown)]
    if len(shown) and (reach := np.ptp(shown) / 3) > 1e-9 * np.abs(shown).max():
        low, high = ax.dataLim.intervaly
        low, high = max(low, shown.min() - reach), min(high, shown.max() + reach)
        ax.set_ylim(low - 0.04 * (high - low), high + 0.04 * (high - low))
