"""ODEBench's systems, each with one term replaced by a network of all the states."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import sympy
import yaml
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

TIMES = np.linspace(0, 10, 512)


class Case(NamedTuple):
    id: int
    states: list[sympy.Symbol]
    known: list[sympy.Expr]
    row: int
    """The equation that lacks `term`."""
    term: sympy.Expr
    starts: list[list[float]]


def read_cases(path: Path) -> list[Case]:
    """The hidden term is the first with the most operations: a nonlinear one, if there is any."""
    cases = []
    for system in json.loads(path.read_text()):
        rates = [sympy.sympify(text) for text in system["substituted"][0]]
        states = list(sympy.symbols(f"x_:{len(rates)}"))
        rates = [sympy.expand(rate, log=False, power_exp=False) for rate in rates]
        terms = [(row, term) for row, rate in enumerate(rates) for term in rate.as_ordered_terms()]
        terms = [(row, term) for row, term in terms if term.free_symbols]
        row, term = max(terms, key=lambda pair: sympy.count_ops(pair[1].as_coeff_Mul()[1]))
        rates[row] -= term
        cases.append(Case(system["id"], states, rates, row, term, system["init"]))
    return cases


def simulate(case: Case, seed: int) -> np.ndarray:
    """Both trajectories, with Gaussian noise of 1 % of each state's standard deviation."""
    rates = [rate + (case.term if i == case.row else 0) for i, rate in enumerate(case.known)]
    f = sympy.lambdify([sympy.Symbol("t"), case.states], rates, "math")
    options = dict(t_eval=TIMES, method="LSODA", rtol=1e-10, atol=1e-12)
    ys = np.array([solve_ivp(f, (0, 10), start, **options).y.T for start in case.starts])
    noise = np.random.default_rng([seed, case.id]).normal(size=ys.shape)
    return ys + 0.01 * ys.std(axis=(0, 1)) * noise


def write_config(case: Case, ys: np.ndarray, folder: Path) -> Path:
    names = [str(state) for state in case.states]
    table = pd.DataFrame(np.concatenate(ys), columns=names)
    table = table.assign(t=np.tile(TIMES, len(ys)), run=np.repeat(range(len(ys)), len(TIMES)))
    table.to_csv(folder / f"{case.id}.csv", index=False)
    equations = dict(zip(names, map(str, case.known), strict=True))
    equations[names[case.row]] += f" + U({', '.join(names)})"
    model = {"states": dict.fromkeys(names, "data"), "networks": {"U": {}}, "equations": equations}
    path = folder / f"{case.id}.yaml"
    path.write_text(
        yaml.safe_dump({"model": model, "data": {"path": f"{case.id}.csv", "id": "run"}})
    )
    return path


def is_recovered(case: Case, candidate: Any, ys: np.ndarray) -> bool:
    """Whether it is one term that, for some constants, is the hidden one off the paths too."""
    names = sympy.symbols(list(candidate.constants))
    form = sympy.sympify(candidate.form["U"])
    if not names or len(form.as_ordered_terms()) > 1:
        return False
    x = np.random.default_rng(0).uniform(*np.quantile(ys, [0.02, 1], (0, 1)), (200, ys.shape[2])).T
    true, found = (
        sympy.lambdify(case.states, case.term)(*x),
        sympy.lambdify([*case.states, *names], form),
    )

    def errors(constants: np.ndarray) -> np.ndarray:
        return np.nan_to_num((found(*x, *constants) - true) / np.abs(true).mean(), nan=1e3)

    start = list(candidate.constants.values())
    return bool(np.abs(least_squares(errors, start, gtol=1e-14, x_scale="jac").fun).max() < 1e-5)
