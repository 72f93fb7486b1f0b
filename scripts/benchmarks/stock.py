"""Both libraries as they come: no setting but the tolerances, and nothing compiled beforehand."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

import ude

from . import cases
from .compare import Row
from .measure import in_new_process, timed


def calls(name: str, library: str) -> list[float]:
    """The seconds of the first loss and gradient, and of a later one."""
    gpu = jax.default_backend() == "gpu"
    case = replace(cases.case("B"), rtol=1e-4) if name == "B" else cases.network_case(name, gpu)
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    jax.config.update("jax_default_matmul_precision", "highest")
    solve_ensemble, tolerances = ude.solve_ensemble, {"rtol": case.rtol, "atol": case.atol}

    def one(model: Any, y0: Any, p: Any) -> Any:
        problem = diffrax.ODETerm(model), diffrax.Tsit5(), 0, case.ts[-1], None, y0, p
        saveat = diffrax.SaveAt(ts=jnp.asarray(case.ts, case.dtype))
        controller = diffrax.PIDController(**tolerances)
        return diffrax.diffeqsolve(*problem, saveat=saveat, stepsize_controller=controller)

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def gradient(model: Any, y0s: Any, ps: Any) -> Any:
        if library == "ude":
            return jnp.mean((solve_ensemble(model, y0s, case.ts, ps, **tolerances).ys - 1) ** 2)
        return jnp.mean((jax.vmap(one, (None, 0, 0))(model, y0s, ps).ys - 1) ** 2)

    operands = jax.block_until_ready((case.weights(), *case.data()))
    start = time.perf_counter()
    jax.block_until_ready(gradient(*operands))
    return [time.perf_counter() - start, timed(lambda: gradient(*operands), 0.5)["seconds"]]


def side_by_side() -> Iterator[Row]:
    for name in ("B", *cases.NETWORKS):
        times = {}
        for library in ("diffrax", "ude"):
            with tempfile.TemporaryDirectory() as folder:
                cold = {"UDE_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
                first, times[library] = in_new_process(calls, name, library, **cold)
            row = {"case": f"stock {name}", "route": library, "first_seconds": first}
            yield row | {"seconds": times[library], "ratio": times["diffrax"] / times[library]}
