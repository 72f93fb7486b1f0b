"""Measurements of the fused engine alone: growth, memory, and one slow trajectory among many."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import ude

from . import cases
from .compare import Row
from .measure import in_new_process, timed
from .routes import diffrax_routes


def _gradient(case: cases.Case, **options: Any) -> Any:
    @eqx.filter_jit
    @eqx.filter_grad
    def gradient(model: Any, y0s: Any, ps: Any) -> Any:
        return jnp.mean(ude.solve_ensemble(model, y0s, case.ts, ps, **options).ys ** 2)

    operands = jax.block_until_ready((case.weights(), *case.data()))
    return lambda: gradient(*operands)


def cost_of(n: int, steps: int) -> list[float]:
    """The seconds of a gradient, and the process's peak memory in bytes."""
    seconds = timed(_gradient(replace(cases.case("B"), n=n), dt=1 / steps, max_steps=2 * steps))
    if stats := jax.devices()[0].memory_stats():
        return [seconds["seconds"], stats["peak_bytes_in_use"]]
    # getrusage would give the parent's peak, if that is higher: Linux keeps it across exec.
    kilobytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return [seconds["seconds"], int(kilobytes) * 1024]


def growth() -> Iterator[Row]:
    sizes = [(10_000, 100), (100_000, 100), (10_000, 1000), (64, 1000), (64, 10_000), (64, 100_000)]
    for n, steps in sizes:
        seconds, peak = in_new_process(cost_of, n, steps)
        row = {"case": "growth", "n": n, "route": f"{steps} steps"}
        yield row | {"seconds": seconds, "peak_megabytes": round(peak / 1e6)}


def in_little_memory(engine: str) -> list[float]:
    """The seconds of a million trajectories' gradient, its peak bytes, and the device's limit."""
    case = replace(cases.case("B"), n=1_000_000)
    task = _gradient(case, rtol=case.rtol, atol=case.atol, method="tsit5", engine=engine)
    seconds, stats = timed(task)["seconds"], jax.devices()[0].memory_stats()
    return [seconds, stats["peak_bytes_in_use"], stats["bytes_limit"]]


def past_device_memory() -> Iterator[Row]:
    """Both engines with 2 % of the GPU's memory, and what the baseline would need."""
    case = replace(cases.case("B"), n=1_000_000)
    baseline = diffrax_routes(case, False)[0].prepare(1.0).func  # pyright: ignore
    need = baseline.memory_analysis().temp_size_in_bytes
    row = {"case": "memory", "n": case.n}
    yield row | {"route": "diffrax", "not_run": f"it needs {need / 1e6:,.0f} MB"}
    for engine in ("fused", "diffrax"):
        share = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.02"}
        seconds, peak, limit = in_new_process(in_little_memory, engine, **share)
        route = f"ude, {engine} engine, within {limit / 1e6:,.0f} MB"
        yield row | {"route": route, "seconds": seconds, "peak_megabytes": round(peak / 1e6)}


def one_slow_trajectory() -> Iterator[Row]:
    """1,000 trajectories of case B, of which one runs 100 times as fast, or blows up."""
    case = replace(cases.case("B"), n=1000)
    y0s, ps = case.data()

    def model(net: Any, t: Any, u: Any, p: Any) -> Any:
        return p[3] * net(t, u, p[:3]) + p[4] * u**2

    @eqx.filter_jit
    @eqx.filter_grad
    def gradient(net: Any, y0s: Any, ps: Any) -> Any:
        sol = ude.solve_ensemble(eqx.Partial(model, net), y0s, case.ts, ps, method="tsit5")
        return jnp.nanmean(sol.ys)

    usual = np.hstack([ps, np.tile([1, 0], (1000, 1))]).astype("float32")
    slow, failing = usual.copy(), usual.copy()
    slow[500, 3], failing[500, 3:] = 100, (0, 1)
    one, two = slice(500, 501), slice(500, 502)
    for name, starts, args in [
        ("all usual", y0s, usual),
        ("one slow", y0s, slow),
        ("the slow one alone", y0s[one], slow[one]),
        ("the slow one and a usual one", y0s[two], slow[two]),
        ("one fails", y0s, failing),
    ]:
        operands = (case.weights(), starts, jnp.asarray(args))
        row = {"case": "one among 1,000", "n": len(starts), "route": name}
        yield row | timed(lambda operands=operands: gradient(*operands))
