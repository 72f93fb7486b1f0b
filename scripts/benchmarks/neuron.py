"""The sweep of examples/neuron.py, beside `jit(vmap(diffrax))` on a sample of its starts."""

import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffrax
import jax
import numpy as np

import ude

from .compare import Row
from .measure import timed

_EXAMPLE = Path(__file__).parents[2] / "examples" / "neuron.py"
_TOLERANCES = {"float64": (1e-5, 1e-8), "float32": (1.2e-5, 1e-6)}
_V_RANGE = np.array([-33.1365, 25.0645])


def sweep(sample: int) -> Iterator[Row]:
    """Both run at the sweep's own tolerances. The error is that of the least and greatest voltage.

    ude's time is that of the whole analysis, and diffrax's that of the solve alone.
    """
    example = runpy.run_path(str(_EXAMPLE))
    model, grid, window, end = (example[name] for name in ("neuron", "GRID", "WINDOW", "END"))
    every = np.stack(np.meshgrid(*grid.values(), indexing="ij"), -1).reshape(-1, len(grid))
    some = np.random.default_rng(0).permutation(every)[:sample]

    seconds = 3 if jax.default_backend() == "gpu" else 15  # A shared CPU changes its pace.

    def ours(starts: np.ndarray, precision: str) -> Row:
        given = {"window": window, "until": end, "precision": precision}
        found = [ude.attractors(model, starts=starts, **given)]  # most of this call is compilation
        row = timed(lambda: found.append(ude.attractors(model, starts=starts, **given)), seconds)
        table = found[-1].to_frame()
        assert list(table["starts"]) == [len(starts)], found[-1]
        error = np.abs(table[["y[0]_min", "y[0]_max"]].to_numpy() / _V_RANGE - 1).max()
        return {
            "case": "neuron",
            "n": len(starts),
            "route": f"ude, {precision}",
            "error": error,
        } | row

    def one(y0: Any) -> Any:
        return diffrax.diffeqsolve(
            *(diffrax.ODETerm(model), diffrax.Tsit5(), 0.0, end, None, y0),
            saveat=diffrax.SaveAt(ts=window, fn=lambda t, y, _: y[0]),
            stepsize_controller=diffrax.PIDController(*_TOLERANCES[y0.dtype.name]),
            max_steps=None,
            throw=False,
        ).ys

    for precision in _TOLERANCES:
        if jax.default_backend() == "gpu":
            yield ours(every, precision)
        if not sample:
            continue
        with jax.enable_x64(precision == "float64"):
            theirs, voltages = jax.jit(jax.vmap(one)).lower(some).compile(), []
            base = timed(lambda f=theirs, v=voltages: v.append(np.asarray(f(some))), 0.5)
        ranges = np.stack([voltages[-1].min(axis=1), voltages[-1].max(axis=1)], axis=1)
        error = float(np.median(np.abs(ranges / _V_RANGE - 1).max(axis=1)))
        yield {
            "case": "neuron",
            "n": sample,
            "route": f"diffrax, {precision}",
            "error": error,
        } | base
        row = ours(some, precision)
        yield row | {"ratio": base["seconds"] / row["seconds"]}
