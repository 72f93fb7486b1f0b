"""One HTML page with no script and no outside resource. All text that goes in is escaped."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable
from html import escape

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ude.runs.summary import Rows

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 72rem;
       margin: 0 auto; padding: 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin-bottom: 0 }
h2 { font-size: 1.15rem; margin: 2rem 0 .3rem; border-bottom: 1px solid #ddd }
p { margin: .4rem 0; max-width: 48rem }
.note { border-left: 3px solid #d55e00; background: #fdf4ee; padding: .4rem .7rem }
.tables { display: flex; flex-wrap: wrap; gap: 1rem 3rem; align-items: start; overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { text-align: left; padding: .15rem 1rem .15rem 0; border-bottom: 1px solid #eee }
.plots { display: grid; gap: .5rem;
         grid-template-columns: repeat(auto-fit, minmax(min(19rem, 100%), 1fr)) }
img { width: 100%; max-width: 34rem }
pre { background: #f6f6f6; padding: .7rem; overflow-x: auto }
"""
_PLOT_STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "font.size": 9,
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
}


def paragraph(text: str, *, note: bool = False) -> str:
    return f"<p{' class=note' if note else ''}>{escape(text)}</p>"


def code(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def tables(*each: Rows) -> str:
    def row(cells: Iterable[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    drawn = (row(t.header, "th") + "".join(row(r, "td") for r in t.rows) for t in each if t.rows)
    return "<div class=tables>" + "".join(f"<table>{rows}</table>" for rows in drawn) + "</div>"


def plots(drawings: Iterable[Callable[[Axes], None]]) -> str:
    """A grid of plots. Each gets a legend if it shows something that those before it did not."""
    images, explained = [], set()
    # The browser draws the text, so a glyph that matplotlib's own font lacks does no harm.
    with matplotlib.rc_context(_PLOT_STYLE), warnings.catch_warnings():  # pyright: ignore[reportArgumentType]
        warnings.filterwarnings("ignore", "Glyph")
        for draw in drawings:
            figure, file = Figure(figsize=(4.6, 2.9)), io.BytesIO()
            ax = figure.add_axes((0.16, 0.16, 0.81, 0.73))
            draw(ax)
            if ax.get_yscale() == "log":
                ax.yaxis.set_major_formatter("{x:g}")
                ax.yaxis.set_minor_formatter("")
            labels = set(ax.get_legend_handles_labels()[1])
            if len(labels) > 1 and not labels <= explained:
                ax.legend(edgecolor="none", framealpha=0.85, fontsize=8)
                explained |= labels
            figure.savefig(file, format="svg", dpi=170, metadata={"Date": None, "Creator": None})
            source = f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
            label = f"{ax.get_title('left')} against {ax.get_xlabel()}"
            images.append(f'<img alt="{escape(label)}" src="{source}">')
    return f"<div class=plots>{''.join(images)}</div>"


def section(title: str, *parts: str) -> str:
    return f"<h2>{escape(title)}</h2>\n" + "\n".join(parts)


def page(title: str, parts: Iterable[str]) -> str:
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        f"<title>{escape(title)}</title>\n<style>{_STYLE}</style>\n<h1>{escape(title)}</h1>\n"
        + "\n".join(parts)
        + "\n</html>\n"
    )
