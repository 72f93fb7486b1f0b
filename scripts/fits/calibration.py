"""How often 95 % intervals and forecast bands hold the truth. docs/results.md has the method.

python scripts/fits/calibration.py [DESIGN ...] [--sets 200]
"""

import argparse
import collections
import json
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.integrate import solve_ivp

import ude


class Study(NamedTuple):
    model: dict[str, Any]
    data: dict[str, Any]
    table: pd.DataFrame
    """Its column `y` is observed."""
    future: pd.DataFrame
    """New measurements, at later times or of new subjects."""
    truth: dict[str, float]
    """By the names of `Result.to_frame`, with the kind where that is not "shared"."""


def positive(guess: float, **more: Any) -> dict[str, Any]:
    return {"guess": guess, "min": 0, **more}


def solved(rates: Callable[..., Any], start: Any, times: np.ndarray) -> np.ndarray:
    span = 0, times[-1]
    return solve_ivp(lambda _, y: rates(*y), span, start, "LSODA", times, rtol=1e-9, atol=1e-12).y


def counts(rng: np.random.Generator) -> Study:
    """Daily cases of an epidemic, negative binomial. The last 15 days are forecast."""
    days = np.arange(1.0, 61)
    S = solved(lambda S, i: [-5e-5 * S * i, 5e-5 * S * i - 0.25 * i], [1e4, 10], days)[0]
    mean = -0.4 * np.diff(S, prepend=1e4)
    table = pd.DataFrame({"t": days, "y": rng.negative_binomial(8, 8 / (8 + mean))})
    model = {
        "parameters": {"b": positive(0.8), "g": positive(0.4), "rho": positive(0.2)},
        "states": {"S": 1e4, "I": 10},
        "equations": {"S": "-b*S*I/1e4", "I": "b*S*I/1e4 - g*I"},
    }
    observe = {"y": {"integral": "rho*b*S*I/1e4", "distribution": "negative_binomial"}}
    truth = {"b": 0.5, "g": 0.25, "rho": 0.4, "y.size noise": 8}
    return Study(model, {"observe": observe}, table[:45], table[45:], truth)


def censored(rng: np.random.Generator) -> Study:
    """Saturable elimination at four doses. About a quarter of the values are below the limit."""
    times, parts = np.array([0.25, 0.5, 1, 2, 3, 4, 6, 8, 10, 12, 16, 20]), []
    for dose in (3, 6, 12, 24, 9):
        c = solved(lambda c: [-2 * c / (3 + c)], [dose], times)[0]
        y = c + np.hypot(0.05, 0.12 * c) * rng.normal(size=len(c))
        parts.append(pd.DataFrame({"id": dose, "t": times, "dose": dose, "y": y}))
    table = pd.concat(parts[:4])
    table["y"] = [f"{y:.6g}" if y >= 0.05 else "<0.05" for y in table["y"]]
    names = {"vmax": 1, "km": 1, "a": 0.2, "b": 0.3}
    model = {
        "parameters": {name: positive(guess) for name, guess in names.items()},
        "states": {"c": "dose"},
        "equations": {"c": "-vmax*c/(km + c)"},
    }
    observe = {"y": {"value": "c", "sd": "sqrt(a^2 + (b*c)^2)"}}
    truth = {"vmax": 2, "km": 3, "a": 0.05, "b": 0.12}
    return Study(model, {"id": "id", "observe": observe}, table, parts[4], truth)


def population(rng: np.random.Generator) -> Study:
    """Thirty subjects with correlated clearances and volumes. Thirty others are forecast."""
    times = np.array([0.5, 1, 2, 4, 8, 12])
    effects = rng.multivariate_normal([0, 0], [[0.09, 0.03], [0.03, 0.04]], 60)
    cl, v = (np.array([2.0, 10.0]) * np.exp(effects)).T[..., None]
    y = 100 / v * np.exp(-cl / v * times + 0.15 * rng.normal(size=(60, 6)))
    table = pd.DataFrame({"id": np.repeat(range(60), 6), "t": np.tile(times, 60), "y": y.ravel()})
    model = {
        "parameters": {"cl": positive(1, correlated=True), "v": positive(20, correlated=True)},
        "states": {"A": 100},
        "equations": {"A": "-cl/v*A"},
    }
    observe = {"y": {"value": "A/v", "distribution": "lognormal"}}
    truth = {"cl typical": 2, "v typical": 10, "cl sd": 0.3, "v sd": 0.2}
    truth |= {"cl, v correlation": 0.5, "y.sd noise": 0.15}
    return Study(model, {"id": "id", "observe": observe}, table[:180], table[180:], truth)


def network(rng: np.random.Generator) -> Study:
    """A loaded spring whose damping is learned. The network can absorb the linear part, `c`."""
    times, parts = np.linspace(0.25, 12, 48), []
    for id, x0 in enumerate((2.0, -1.0)):
        x = solved(lambda x, v: [v, 0.5 - 3 * x - 0.1 * v - 0.05 * v**3], [x0, 0], times)[0]
        y = x + 0.05 * rng.normal(size=len(x))
        parts.append(pd.DataFrame({"id": id, "t": times, "x0": x0, "y": y}))
    table = pd.concat(parts)
    model = {
        "parameters": {"k": positive(2), "f": {"guess": 1}, "c": positive(0.3)},
        "states": {"x": "x0", "v": 0},
        "networks": {"U": {"zero_at_zero": True}},
        "equations": {"x": "v", "v": "f - k*x - c*v - U(v)"},
    }
    data = {"id": "id", "observe": {"y": "x"}}
    truth = {"k": 3, "f": 0.5, "c": 0.1}
    return Study(model, data, table[table["t"] <= 9], table[table["t"] > 9], truth)


DESIGNS = {each.__name__: each for each in (counts, censored, population, network)}


def outcomes(study: Study, folder: Path) -> dict[str, float]:
    """For each interval 1 if it holds the truth, or NaN if it is withheld; and the band's share."""
    study.table.to_csv(folder / "data.csv", index=False)
    config = {"model": study.model, "data": study.data | {"path": "data.csv", "start": 0}}
    (folder / "config.yaml").write_text(json.dumps(config))
    result, found = ude.train(folder / "config.yaml"), {}
    for row in result.to_frame().itertuples():
        if (name := f"{row.name} {row.kind}".removesuffix(" shared")) in study.truth:
            found[name] = (
                np.nan if np.isnan(row.lower) else row.lower <= study.truth[name] <= row.upper
            )
    band = result.predict(study.future, bands="observations")
    return found | {
        "forecast band": band["y_observed"].between(band["y_lower"], band["y_upper"]).mean()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("designs", nargs="*", default=list(DESIGNS))
    parser.add_argument("--sets", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first data set")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for design in options.designs:
        each = collections.defaultdict(list)
        with tempfile.TemporaryDirectory() as scratch:
            for seed in range(options.first, options.first + options.sets):
                study = DESIGNS[design](np.random.default_rng(seed))
                for name, outcome in outcomes(study, Path(scratch)).items():
                    each[name].append(float(outcome))
        for name, values in each.items():
            given = [value for value in values if not np.isnan(value)]
            share = f"{100 * np.mean(given):.1f} %" if given else "-"
            print(f"{design}, {name}: {share}, {len(values) - len(given)} withheld", flush=True)


if __name__ == "__main__":
    main()
