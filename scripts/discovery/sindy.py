"""PySINDy on an ODEBench case, with the same known terms and an oracle to choose its settings."""

import itertools
import warnings

import numpy as np
import pysindy as ps
import sympy
from odebench import TIMES, Case


def libraries(states: list[sympy.Symbol]) -> list[list[sympy.Expr]]:
    """Cubic polynomials; with sines, cosines and exp(-x); and with products of two sines."""
    cubic = sorted(sympy.itermonomials(states, 3), key=sympy.default_sort_key)
    waves = [f(x) for x in states for f in (sympy.sin, sympy.cos)]
    others = [*waves, *(sympy.exp(-x) for x in states)]
    products = [a * b for a, b in itertools.combinations(waves, 2)]
    return [cubic, cubic + others, cubic + others + products]


def regressions(case: Case, ys: np.ndarray, terms: list[sympy.Expr]) -> list[np.ndarray]:
    """Columns of the terms and then of the target: by smoothed derivatives, and in weak form."""
    functions = sympy.lambdify(case.states, [*terms, case.known[case.row]])

    def columns(y: np.ndarray) -> np.ndarray:
        return np.stack(np.broadcast_arrays(*functions(*y.T), TIMES)[:-1], axis=1)

    def stacked(pairs: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        values, rates = (
            np.vstack([np.asarray(a) for a in each]) for each in zip(*pairs, strict=True)
        )
        return np.c_[values[:, :-1], rates[:, case.row] - values[:, -1]]

    found = []
    for window in (11, 31, 81):
        method = ps.SmoothedFiniteDifference(smoother_kws={"window_length": window})
        pairs = []
        for y in ys:
            rates = method(y, TIMES)
            pairs.append((columns(method.smoothed_x_), rates))
        found.append(stacked(pairs))
    for half_width in (0.15, 0.5, 1.5):
        np.random.seed(0)  # PySINDy draws its subdomains from the global generator.
        weak = ps.WeakPDELibrary(
            ps.IdentityLibrary(), spatiotemporal_grid=TIMES, K=200, H_xt=half_width
        )
        axes = {"ax_time": 0, "ax_coord": 1}
        pairs = [
            (weak.fit_transform(columns(y)), weak.convert_u_dot_integral(ps.AxesArray(y, axes)))
            for y in ys
        ]
        found.append(stacked(pairs))
    return found


def recovers(case: Case, ys: np.ndarray) -> bool:
    """Whether any library, derivative and threshold leaves exactly the hidden term."""
    wanted = case.term.as_coeff_Mul()[1]
    for terms in (each for each in libraries(case.states) if wanted in each):
        with warnings.catch_warnings(action="ignore"):
            tables = regressions(case, ys, terms)
        for table in tables:
            theta, target = table[:, :-1], table[:, -1:] / np.linalg.norm(table[:, -1])
            for threshold, alpha in itertools.product(
                np.geomspace(0.01, 0.9, 10), (1e-6, 1e-3, 0.05)
            ):
                with warnings.catch_warnings(action="ignore"):
                    fitted = ps.STLSQ(threshold, alpha, normalize_columns=True).fit(theta, target)
                if [terms[i] for i in np.flatnonzero(fitted.coef_)] == [wanted]:
                    return True
    return False
