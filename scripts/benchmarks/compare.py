"""Run cases against the baseline and the peers. Each function yields rows of results."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from .cases import NETWORKS, Case, LorenzUde, wide_case
from .measure import Route, errors, matching_factor, reference, timed
from .peers import PEERS
from .routes import diffrax_routes, ude_route, ude_solution, without_a_solve

Row = dict[str, Any]

_TANH = {"float32": 19, "float64": 32}  # floating-point operations


def operations(case: Case) -> int:
    """Those that one accepted Tsit5 step needs, in the networks and in combining the stages.

    A gradient solves, solves again with the probe, and goes back through the transposes and the
    outer products. Rejected steps, further ones that the probe asks for, and whatever is computed
    again rather than stored, are not counted.
    """
    layers = case.weights().net.layers
    states = case.data()[0].shape[1]
    points = states // layers[0].in_features
    unused = layers[-1].weight[1:].size if isinstance(case.model, LorenzUde) else 0
    products = 2 * points * (sum(layer.weight.size for layer in layers) - unused)
    units = points * sum(layer.out_features for layer in layers[:-1])
    linear, activations = 6 * products + 70 * states, 6 * units * (1 + _TANH[case.dtype])
    if case.task == "solve":
        return linear + activations
    return 5 * linear + 2 * activations + 6 * 8 * units


def measured(case: Case, route: Route, factor: float) -> Row:
    start = time.perf_counter()
    task = route.prepare(factor)
    row = {"case": case.name, "n": case.n, "route": route.name, "rtol": case.rtol * factor}
    row |= {"prepare_seconds": time.perf_counter() - start} | timed(task)
    return row | {"seconds": row["seconds"] / (case.steps if route.repeats else 1)}


def against_baseline(case: Case, peers: bool, every_setting: bool) -> Iterator[Row]:
    """The fastest diffrax setting, then every other route at no more than its error."""
    exact, baselines = reference(case), []
    for route in diffrax_routes(case, every_setting):
        baselines.append(measured(case, route, 1.0) | errors(route, 1.0, exact))
    best = min(baselines, key=lambda row: row["seconds"])
    for row in baselines:
        yield row | {"ratio": best["seconds"] / row["seconds"], "baseline": row is best}

    def matched(route: Route) -> Row:
        factor, achieved = matching_factor(route, exact, best)
        row = measured(case, route, factor)
        return row | achieved | {"ratio": best["seconds"] / row["seconds"]}

    ours = matched(ude_route(case))
    if case.name in ("A", "B", *NETWORKS):
        given = (case.weights(), *case.data(), case.ts, ours["rtol"] / case.rtol)
        steps = float(ude_solution(case, *given, method="tsit5").steps.astype("float32").sum())
        rate = steps * operations(case) / ours["seconds"]
        peak = peak_flops(case.dtype)
        ours |= {"steps": steps / case.n, "flops": rate, "share_of_peak": rate / peak}
    yield ours
    if case.task == "step":
        row = measured(case, without_a_solve(case), 1.0)
        yield row | {"ratio": best["seconds"] / row["seconds"]}
    if every_setting:
        yield matched(ude_route(case, "ude (no method named)", method=None))
    for build in PEERS.get(case.name, ()) if peers else ():
        try:
            yield matched(build(case))
        except Exception as cause:  # a peer's failure is a result, and must not lose the others
            why = f"{type(cause).__name__}: {cause}".splitlines()[0][:200]
            yield {"case": case.name, "n": case.n, "route": build.__name__, "not_run": why}


def over_sizes(case: Case, largest_baseline: int) -> Iterator[Row]:
    """N from 1 to a million, at the tolerance that matches the baseline's error at the usual N."""
    exact, ours = reference(case), ude_route(case)
    target = errors(diffrax_routes(case, False)[0], 1.0, exact)
    factor, _ = matching_factor(ours, exact, target)
    for n in (1, 100, 10_000, 100_000, 1_000_000):
        sized = replace(case, name=f"{case.name} by N", n=n)
        row = measured(sized, ude_route(sized), factor)
        if n <= largest_baseline:
            base = measured(sized, diffrax_routes(sized, False)[0], 1.0)
            row["ratio"] = base["seconds"] / row["seconds"]
            yield base | {"baseline": True}
        yield row
        if row["seconds"] > 5:
            return


def over_widths(n: int, widths: list[int]) -> Iterator[Row]:
    """Both engines on two hidden layers. `ratio` is the better one's time over each one's."""
    for width in widths:
        case = wide_case(width, n)
        given = (case.weights(), *case.data(), case.ts, 1.0)
        chosen = jax.eval_shape(lambda c=case, g=given: ude_solution(c, *g, method="tsit5")).engine
        rows = [
            measured(case, ude_route(case, f"width {width}, {engine}", engine=engine), 1.0)
            | {"width": width, "engine": engine, "auto": engine == chosen}
            for engine in ("fused", "diffrax")
        ]
        for row in rows:
            yield row | {"ratio": min(r["seconds"] for r in rows) / row["seconds"]}


def peak_flops(dtype: str) -> float:
    """The rate of a large matrix product, without TensorFloat-32."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    x = jax.random.normal(jax.random.key(0), (size, size), dtype)
    product = jax.jit(lambda x: jnp.matmul(x, x, precision="highest"))
    return 2 * size**3 / timed(lambda: product(x))["seconds"]
