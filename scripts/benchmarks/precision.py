"""Work against precision on the stiff test set, beside diffrax and SciPy."""

import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

import ude

from .compare import Row
from .measure import timed
from .stiff_problems import PROBLEMS


def _solvers(name: str, y0: np.ndarray, span: list[float]) -> dict[str, Callable[..., Any]]:
    rate, stiff = PROBLEMS[name], name != "PLEI"

    def model(t: Any, y: Any, _: Any) -> Any:
        return rate(jnp, y)

    def ours(method: str | None, rtol: Any, atol: Any) -> Any:
        return ude.solve(model, y0, span, rtol=rtol, atol=atol, method=method).ys[-1]

    def theirs(rtol: Any, atol: Any) -> Any:
        gains = {"pcoeff": 0.3, "icoeff": 0.4} if stiff else {}
        solver = diffrax.Kvaerno5() if stiff else diffrax.Dopri8()
        control = diffrax.PIDController(rtol, atol, **gains)
        problem = (diffrax.ODETerm(model), solver, *span, None, y0)
        sol = diffrax.diffeqsolve(
            *problem, stepsize_controller=control, max_steps=50_000, throw=False
        )
        return jnp.where(sol.result == diffrax.RESULTS.successful, sol.ys[-1], jnp.nan)

    def scipy(method: str, rtol: float, atol: float) -> Any:
        return solve_ivp(lambda t, y: rate(np, y), span, y0, method, rtol=rtol, atol=atol).y[:, -1]

    solvers = {"ude": jax.jit(functools.partial(ours, None)), "diffrax": jax.jit(theirs)}
    if not stiff:
        solvers["ude dopri8"] = jax.jit(functools.partial(ours, "dopri8"))
    methods = ("LSODA", "Radau" if stiff else "DOP853")
    return solvers | {f"SciPy {m}": functools.partial(scipy, m) for m in methods}


def work_precision(reference: Path) -> Iterator[Row]:
    """`reference` is JSON that gives each problem's `t0`, `t1`, `y0` and end state `y_t1`."""
    published = json.loads(reference.read_text())
    for name in PROBLEMS:
        entry = published[name]
        exact, span = np.array(entry["y_t1"]), [float(entry["t0"]), float(entry["t1"])]
        for route, solve in _solvers(name, np.array(entry["y0"], float), span).items():
            for rtol in (1e-4, 1e-6, 1e-8):
                task = functools.partial(solve, rtol, float(rtol * np.abs(exact).min()))
                error = float(np.max(np.abs(np.asarray(task()) / exact - 1)))
                row = {"case": name, "route": route, "rtol": rtol}
                if np.isnan(error):
                    yield row | {"not_run": f"it failed at rtol {rtol:g}"}
                else:
                    yield row | {"error": error} | timed(task, 0.05)
