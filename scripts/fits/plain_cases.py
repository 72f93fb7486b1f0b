"""The reference problems, written out for the two plain methods."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from cases import HERE, OPTIMA, Bench, cpu_time, lorenz_error, reached, wrong_guesses
from plain import Problem, adam_for, predict, with_scipy

from ude.runs.config import read_config
from ude.runs.setup import prepare


def _records(table: pd.DataFrame, time: str, columns: list[str], id: str | None = None) -> tuple:
    groups = [group for _, group in table.groupby(id)] if id else [table]
    most = max(map(len, groups))
    ts = [np.pad(g[time].to_numpy(float), (0, most - len(g)), "edge") for g in groups]
    ys = [np.pad(g[columns], ((0, most - len(g)), (0, 0)), constant_values=np.nan) for g in groups]
    return np.array(ts), np.array(ys)


def _pick(values: Any, index: Any) -> Any:
    return values[index] if isinstance(index, int) else jnp.asarray(values)[index]


def _solver(method: str, problem: Problem, bench: Bench) -> Callable[..., tuple]:
    """A timed function from a guess to the estimates, the network and the SSE."""
    adam = adam_for(problem)

    def run(guess: Any) -> tuple:
        began, guess = cpu_time(), np.array(guess, float)
        if method == "adam":
            found = adam(guess)
        else:
            p, sse = with_scipy(problem, guess)
            found = p, None, sse
        bench.seconds.append(cpu_time() - began)
        return found

    return run


def lynx_hare(method: str, bench: Bench) -> str:
    def rate(y: Any, p: Any, *_: Any) -> Any:
        return (p[0] - p[1] * y[1]) * y[0], (p[3] * y[0] - p[2]) * y[1]

    records = _records(
        pd.read_csv(bench.table("lynx_hare/lynx_hare.csv")), "year", ["hare", "lynx"]
    )
    run = _solver(method, Problem(rate, lambda p, _: p[4:], *records, log=True), bench)
    sses = [run([*guess.values(), 30, 4])[2] for guess in wrong_guesses("lynx_hare")]
    return reached(sses, OPTIMA["lynx_hare"])


def alpha_pinene(method: str, bench: Bench) -> str:
    def rate(y: Any, k: Any, *_: Any) -> Any:
        pairing = k[3] * y[2] - k[4] * y[4]
        middle = k[1] * y[0] - k[2] * y[2] - pairing
        return -(k[0] + k[1]) * y[0], k[0] * y[0], middle, k[2] * y[2], pairing

    table = pd.read_csv(bench.table("alpha_pinene/alpha_pinene.csv"))
    records = _records(table, "t", list(table.columns[1:]))
    run = _solver(method, Problem(rate, lambda *_: [100.0, 0, 0, 0, 0], *records, t0=0.0), bench)
    sses = [run(list(guess.values()))[2] for guess in wrong_guesses("alpha_pinene")]
    return reached(sses, OPTIMA["alpha_pinene"])


def theophylline(method: str, bench: Bench, *, each: bool = False) -> str:
    """The parameters ride along as constant states, so that each subject can have its own."""
    table = pd.read_csv(bench.table("Theoph.csv"))
    doses = table.groupby("Subject")["Dose"].first().to_numpy()
    ts, ys = _records(table, "Time", ["conc"], "Subject")

    def rate(y: Any, *_: Any) -> Any:
        return -y[2] * y[0], y[2] * y[0] / y[4] - y[3] * y[1], 0 * y[0], 0 * y[0], 0 * y[0]

    def start(p: Any, i: Any) -> Any:
        return [_pick(doses, i), 0.0, *_pick(p.reshape(-1, 3), i * each)]

    problem, sses = Problem(rate, start, ts, ys, lambda ys: ys[..., 1:2]), []
    run = _solver(method, problem, bench)
    for guess in (list(g.values()) for g in wrong_guesses("theophylline")):
        if each and method == "scipy":  # twelve small fits, as anyone would run them
            ones = [
                dataclasses.replace(
                    problem, ts=ts[i, None], ys=ys[i, None], start=lambda p, _, d=d: [d, 0, *p]
                )
                for i, d in enumerate(doses)
            ]
            sses.append(sum(_solver(method, one, bench)(guess)[2] for one in ones))
            bench.seconds[-len(ones) :] = [sum(bench.seconds[-len(ones) :])]
        else:
            sses.append(run(guess * (len(doses) if each else 1))[2])
    return reached(sses, OPTIMA["theophylline_each" if each else "theophylline"])


def gause(method: str, bench: Bench) -> str:
    def rate(y: Any, p: Any, *_: Any) -> Any:
        crowding = (y[0] + p[4] * y[1]) / p[2], (y[1] + p[5] * y[0]) / p[3]
        return p[0] * y[0] * (1 - crowding[0]), p[1] * y[1] * (1 - crowding[1])

    table = pd.read_csv(bench.table("gause/competition.csv"))
    ts, ys = _records(table, "day", ["caudatum", "aurelia"], "treatment")
    run = _solver(method, Problem(rate, lambda _, i: _pick(ys[:, 0], i), ts, ys), bench)
    return f"SSE {run([1, 1, 200, 200, 1, 1])[2]:.7g}"


def lorenz(method: str, bench: Bench) -> str:
    def rate(y: Any, p: Any, *_: Any) -> Any:
        return p[0] * (y[1] - y[0]), y[0] * (p[1] - y[2]) - y[1], y[0] * y[1] - p[2] * y[2]

    data = prepare(read_config(HERE / "lorenz.yaml")).data
    problem = Problem(rate, lambda p, _: [-p[3], p[4], p[5]], np.array(data.ts), np.array(data.ys))
    p = _solver(method, problem, bench)([5, 15, 1, 7, 6, 25])[0]
    return lorenz_error(dict(zip(("sigma", "rho", "beta"), p, strict=False)))


def _test_rmse(problem: Problem, p: Any, net: Any, skip: int = 0) -> float:
    errors = problem.errors(jnp, predict(problem, p, net), problem.ys)[:, skip:]
    return float(jnp.sqrt(jnp.mean(errors**2)))


def _driven(bench: Bench, folder: str, input: str, output: str, **rest: Any) -> list[Problem]:
    tables = (pd.read_csv(bench.table(f"{folder}/{n}.csv")) for n in ("estimation", "validation"))
    parts = ((*_records(t, "t", [output]), t[input].to_numpy()) for t in tables)
    return [Problem(ts=ts, ys=ys, input=u, **rest) for ts, ys, u in parts]


def tanks(method: str, bench: Bench) -> str:
    """The test record starts from the other's fitted state, and its first 50 rows are skipped."""

    def rate(y: Any, k: Any, u: Any, net: Any) -> Any:
        root, extra = jnp.sqrt(jnp.maximum(y, 1e-9)), 0.1 * net(y / 5 - 1)
        return -k[0] * root[0] + k[3] * u + extra[0], k[1] * root[0] - k[2] * root[1] + extra[1]

    train, test = _driven(
        bench,
        "cascaded_tanks",
        "u",
        "y",
        rate=rate,
        start=lambda p, _: p[4:],
        observe=lambda ys: jnp.minimum(ys[..., 1:], 10),
        network=(2, 2, 8),
    )
    p, net, _ = _solver(method, train, bench)([0.05] * 4 + [5, 5])
    return f"test RMSE {_test_rmse(test, p, net, 50):.3f} V"


def emps(method: str, bench: Bench) -> str:
    def rate(y: Any, p: Any, u: Any, net: Any) -> Any:
        friction = p[1] * y[1] + p[2] * jnp.tanh(y[1] / 0.001) - p[3] + net(10 * y[1:])[0]
        return y[1], (35.15065188 * u - friction) / p[0]

    train, test = _driven(
        bench,
        "emps",
        "vir",
        "qm",
        rate=rate,
        start=lambda *_: [0.0, 0.0],
        observe=lambda ys: ys[..., :1],
        network=(1, 1, 16),
    )
    p, net, _ = _solver(method, train, bench)([100, 200, 20, 3])
    return f"test RMSE {1000 * _test_rmse(test, p, net):.2f} mm"


def _forecast(bench: Bench, path: str, rate: Any, guess: list, network: tuple) -> str:
    table = pd.read_csv(bench.table(path))
    ts, ys = _records(table, table.columns[0], list(table.columns[1:]))
    whole = Problem(rate, lambda p, _: p[-2:], ts, ys, log=True, network=network)
    cut = int(np.sum(ts - ts[0, 0] <= 0.75 * np.ptp(ts)))
    train = dataclasses.replace(whole, ts=ts[:, :cut], ys=ys[:, :cut])
    p, net, sse = _solver("adam", train, bench)(guess)
    test, training = _test_rmse(whole, p, net, cut), np.sqrt(sse / (2 * cut))
    return f"log RMSE: test {test:.3f}, training {training:.3f}"


def lynx_hare_network(method: str, bench: Bench) -> str:
    def rate(y: Any, p: Any, _: Any, net: Any) -> Any:
        extra = 20 * net(y / 30 - 1)
        return p[0] * y[0] + extra[0], -p[1] * y[1] + extra[1]

    return _forecast(bench, "lynx_hare/lynx_hare.csv", rate, [0.5, 0.8, 30, 4], (2, 2, 16))


def veilleux_network(method: str, bench: Bench) -> str:
    def rate(y: Any, p: Any, _: Any, net: Any) -> Any:
        eaten = jnp.logaddexp(net(y[:1] / 100)[0], 0) * y[0] / 30 * y[1]
        return p[0] * y[0] * (1 - y[0] / p[1]) - eaten, p[2] * eaten - p[3] * y[1]

    return _forecast(bench, "veilleux/veilleux.csv", rate, [2, 400, 0.5, 1, 15, 6], (1, 1, 16))


WITHOUT_NETWORK = {
    **{f.__name__: f for f in (lynx_hare, alpha_pinene, theophylline, gause, lorenz)},
    "theophylline_each": partial(theophylline, each=True),
}
PLAIN = {
    "scipy": WITHOUT_NETWORK,
    "adam": WITHOUT_NETWORK
    | {f.__name__: f for f in (tanks, emps, lynx_hare_network, veilleux_network)},
}
