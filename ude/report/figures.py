"""Plots as images inside a page, under one key, and the colours and rules that they share."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable
from html import escape
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.dates import AutoDateLocator, date2num, num2date
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, ScalarFormatter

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


def dated(ax: Axes, calendar: tuple[float, float] | None) -> None:
    """Marks an axis of plain times with their dates, given their origin and unit in seconds."""
    if calendar is None:
        return
    origin, unit = calendar
    low, high = limits = ax.get_xlim()
    days = [(origin + unit * t) / 86400 + date2num(np.datetime64("1970-01-01")) for t in limits]
    if not all(-700_000 < day < 2_900_000 for day in days):  # The years 1 to 9999.
        return
    locator = AutoDateLocator(minticks=3, maxticks=6, tz="UTC")
    ticks = np.array(locator.tick_values(*num2date(days, tz="UTC")))
    ticks = ticks[(ticks >= days[0]) & (ticks <= days[1])]
    form = (
        "%Y-%m" if days[1] - days[0] > 400 else "%d %b" if days[1] - days[0] > 4 else "%d %b %H:%M"
    )
    form = "%H:%M:%S" if days[1] - days[0] < 0.5 else form
    labels = [date.strftime(form) for date in num2date(ticks, tz="UTC")]
    ax.set_xticks(np.interp(ticks, days, (low, high)), labels)
    first = num2date(ticks[0] if len(ticks) else days[0], tz="UTC")
    ax.set_xlabel(
        ax.get_xlabel()
        + ("" if "%Y" in form else f", {first:%Y}" if "%d" in form else f", {first:%Y-%m-%d}")
    )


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


Drawing = Callable[[Axes], None]
MOST_PLOTS = 24
_STYLE = {
    "axes.edgecolor": "#8c8c8c",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.titley": 1.0,
    "axes.labelcolor": "#444444",
    "font.size": 9.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "ude",
    "text.color": "#222222",
    "xtick.color": "#8c8c8c",
    "xtick.labelcolor": "#444444",
    "ytick.color": "#8c8c8c",
    "ytick.labelcolor": "#444444",
}


def plots(drawings: Iterable[Drawing], height: float = 2.9) -> str:
    images, key = [], {}
    # The browser draws the text, so a glyph that matplotlib's own font lacks does no harm.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        for draw in drawings:
            # A fixed frame lines the plots up, and halves the time that a layout engine takes.
            figure, file = Figure(figsize=(4.2, height)), io.BytesIO()
            ax = figure.add_subplot()
            figure.subplots_adjust(0.17, 0.49 / height, 0.96, 1 - 0.32 / height)
            draw(ax)
            _fit_labels(figure, ax)
            for handle, label in zip(*ax.get_legend_handles_labels(), strict=True):
                key.setdefault(_plain(label), _swatch(handle))
            about = {"Date": None, "Creator": None}
            figure.savefig(file, format="svg", dpi=200, metadata=about, transparent=True)
            source = f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
            alt = _plain(", ".join(filter(None, (ax.get_title("left"), ax.get_xlabel()))))
            images.append(f'<img alt="{escape(alt)}" src="{source}">')
    entries = "".join(f"<li>{swatch}{escape(label)}</li>" for label, swatch in key.items())
    legend = f"<ul class=key>{entries}</ul>" if len(key) > 1 else ""
    kind = "plots pairs" if len(images) == 4 else "plots"
    return f'{legend}<div class="{kind}">{"".join(images)}</div>'


def _plain(label: str) -> str:
    return label.replace(r"\$", "$")


def _fit_labels(figure: Figure, ax: Axes) -> None:
    """Keeps the tick labels within the frame's margins."""

    def short(value: float, _: Any = None) -> str:
        text = f"{value:.5g}" if value == 0 or abs(value) >= 1e-3 else f"{value:.4e}"
        digits, _, power = text.partition("e")
        text = f"{float(digits):g}e{int(power)}" if power else digits
        return text.replace("-", "\N{MINUS SIGN}")

    if ax.get_yscale() == "log":
        ax.yaxis.set_minor_formatter("")
    elif len(ax.get_yticks()):
        ax.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    for each in figure.axes:
        ticks = each.get_yticks()
        distinct = len({short(tick) for tick in ticks}) == len(ticks)
        each.yaxis.set_major_formatter(short if distinct else ScalarFormatter())
    low, high = sorted(ax.get_ylim())
    widest = max((len(short(y)) for y in ax.get_yticks() if low <= y <= high), default=0)
    figure.subplots_adjust(left=max(0.17, 0.04 + 0.02 * widest + 0.06 * bool(ax.get_ylabel())))
    if ax.get_xscale() == "log":
        ax.xaxis.set_major_formatter(short)
    if any(label.get_rotation() for label in ax.get_xticklabels()):
        figure.subplots_adjust(bottom=0.26)
    if len(figure.axes) > 1:
        figure.subplots_adjust(right=0.93)


def _swatch(handle: Artist) -> str:
    if not isinstance(handle, Line2D):
        hatched = getattr(handle, "get_hatch", lambda: None)()
        shape = '<path d="M2 12 10 0M8 12 16 0M14 12 22 0" stroke="#8c8c8c"/>'
        if not hatched:
            fill = to_hex(handle.get_facecolor()[0])  # pyright: ignore[reportAttributeAccessIssue]
            shape = f'<rect width="24" height="12" fill="{fill}" opacity=".2"/>'
    elif handle.get_linestyle() != "None":
        dashes = {"-": "none", ":": "2 3", "-.": "9 3 2 3"}.get(str(handle.get_linestyle()), "4 3")
        stroke = f'stroke="{to_hex(handle.get_color())}" stroke-dasharray="{dashes}"'
        shape = f'<path d="M0 6H24" {stroke} stroke-width="{1.5 * handle.get_linewidth():g}"/>'
    elif handle.get_marker() == "s":
        stroke = f'stroke="{to_hex(handle.get_color())}" stroke-width="1.4"'
        shape = f'<rect x="14" y="2.5" width="7" height="7" fill="none" {stroke}/>'
    else:
        shape = f'<circle cx="18" cy="6" r="3.5" fill="{to_hex(handle.get_color())}"/>'
    return f'<svg viewBox="0 0 24 12" aria-hidden="true">{shape}</svg>'
