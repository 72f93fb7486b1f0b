"""Other ensemble solvers. Each builder raises ImportError where its package is missing."""

import os
from collections.abc import Callable
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from .cases import Case
from .measure import Route, sample


def _gradsolve() -> Any:
    os.environ.setdefault("GRADSOLVE_X64", "0")  # or importing it switches x64 on for every case
    with jax.enable_x64():
        import gradsolve
    return gradsolve


def _on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def gradsolve_kernel(case: Case) -> Route:
    """gradsolve's hand-written Lorenz kernel, on device arrays already in its own layout."""
    _gradsolve()
    from gradsolve.cuda._ffi_bridge import make_runner

    run = make_runner("lorenz", 3, case.dtype, "cuda" if _on_gpu() else "cpu")

    def task(y0s: Any, ps: Any, factor: float) -> Callable[[], Any]:
        columns, rho = jnp.asarray(np.asarray(y0s).T), jnp.asarray(ps[:, 0])
        options = (case.ts[-1], case.rtol * factor, case.atol * factor, 10**5)
        solve = jax.jit(lambda columns, rho: run(columns, rho, *options)[0])
        return lambda: solve(columns, rho)

    return Route(
        "gradsolve (hand-written kernel)",
        lambda factor: task(*case.data(), factor),
        lambda factor: np.asarray(task(*sample(case)[:2], factor)()).T[:, None],
    )


def gradsolve_replay(case: Case) -> Route:
    """gradsolve's route for a model with a network: record the steps, and replay them in JAX.

    It works in float64 only. A gradient is timed on steps recorded beforehand, which favours it,
    since training has to record them again as the weights move.
    """
    gradsolve = _gradsolve()
    weights, rest = eqx.partition(case.weights(), eqx.is_array)
    flat, unravel = ravel_pytree(weights)
    width = case.draw(np.random.default_rng(0), 1)[1].shape[1]

    def record(y0s: Any, ps: Any, ts: np.ndarray, factor: float) -> Callable[[Any], Any]:
        def rate(t: Any, y: Any, p: Any) -> Any:
            model = jax.tree.map(lambda x: x.astype(y.dtype), unravel(p[width:].astype(flat.dtype)))
            return eqx.combine(model, rest)(t, y, p[:width])

        def params(flat: Any) -> Any:
            return jnp.hstack([ps, jnp.tile(flat, (len(ps), 1))]).astype(float)

        problem = SimpleNamespace(
            name="ude", dim=y0s.shape[1], t0=0.0, t1=float(ts[-1]), is_stiff=case.stiff, f_jax=rate
        )
        closure = gradsolve.grad_closure(
            problem,
            np.asarray(y0s, float),
            np.asarray(params(flat)),
            saveat=ts,
            rtol=case.rtol * factor,
            atol=case.atol * factor,
            device="cuda" if _on_gpu() else "cpu",
        )
        return lambda flat: closure(params(flat))

    def prepare(factor: float) -> Callable[[], Any]:
        with jax.enable_x64():
            solve = record(*case.data(), case.ts, factor)
            task = jax.jit(jax.value_and_grad(lambda w: jnp.mean((solve(w) - 1) ** 2)))
            compiled = task.lower(flat).compile()
        return lambda: compiled(flat)

    def states(factor: float) -> np.ndarray:
        with jax.enable_x64():
            return np.asarray(record(*sample(case), factor)(flat))

    return Route("gradsolve (replay only, float64)", prepare, states, coarse=True)


def torchode_route(case: Case) -> Route:
    """torchode's Tsit5, which gives each trajectory its own steps, on the Lorenz cases."""
    import torch
    import torchode

    device = "cuda" if _on_gpu() else "cpu"

    def tensor(x: Any) -> Any:
        return torch.tensor(np.asarray(x, case.dtype), device=device)

    layers = case.model.net.layers if isinstance(case.model, eqx.Module) else []  # pyright: ignore
    weights = [tensor(x).requires_grad_() for layer in layers for x in (layer.weight, layer.bias)]

    def rate(t: Any, u: Any, p: Any) -> Any:
        x, y, z = u.unbind(1)
        if not weights:
            return torch.stack([10 * (y - x), x * (p[:, 0] - z) - y, x * y - 8 / 3 * z], 1)
        learned = torch.addmm(weights[1], u, weights[0].T).tanh() @ weights[2][0] + weights[3][0]
        a, b, c = p.unbind(1)
        return torch.stack([a * (y - learned), x * (b - z) - y, x * y - c * z], 1)

    def task(y0s: Any, ps: Any, ts: np.ndarray, factor: float, gradient: bool) -> Callable[[], Any]:
        term = torchode.ODETerm(rate, with_args=True, with_stats=False)
        control = torchode.IntegralController(case.atol * factor, case.rtol * factor, term=term)
        solver = torchode.AutoDiffAdjoint(
            torchode.Tsit5(term=term), control, backprop_through_step_size_control=False
        )
        y0s, ps, times = tensor(y0s), tensor(ps), tensor(np.tile(ts, (len(y0s), 1)))
        saves = times if len(ts) > 1 else None
        problem = torchode.InitialValueProblem(y0s, 0 * times[:, 0], times[:, -1], saves)

        def run() -> Any:
            with torch.set_grad_enabled(gradient):
                ys = solver.solve(problem, args=ps).ys
                if gradient:
                    torch.autograd.grad(((ys - 1) ** 2).mean(), weights)
            if _on_gpu():
                torch.cuda.synchronize()
            return ys

        return run

    return Route(
        "torchode",
        lambda factor: task(*case.data(), case.ts, factor, case.task != "solve"),
        lambda factor: task(*sample(case), factor, False)().cpu().numpy(),
    )


def cubie_route(case: Case) -> Route:
    """cubie's fused Tsit5 on the plain Lorenz system. Its inputs and results stay on the GPU."""
    if not _on_gpu():
        raise ImportError("cubie needs a GPU")
    import cubie
    import cupy

    system = cubie.create_ODE_system(
        ["dx = 10*(y - x)", "dy = x*(rho - z) - y", "dz = x*y - 8.0/3.0*z"],
        states={"x": 1.0, "y": 0.0, "z": 0.0},
        parameters={"rho": 21.0},
        precision=np.float32,
    )

    def solver(factor: float) -> Any:
        tolerances = {"rtol": case.rtol * factor, "atol": case.atol * factor}
        return cubie.Solver(
            system, algorithm="tsit5", save_every=1.0, output_types=["state"], **tolerances
        )

    def columns(*arrays: Any) -> list[np.ndarray]:
        return [np.ascontiguousarray(np.asarray(x).T) for x in arrays]

    def prepare(factor: float) -> Callable[[], Any]:
        ready, grid = solver(factor), [cupy.asarray(x) for x in columns(*case.data())]

        def run() -> None:
            ready.solve(*grid, duration=1.0, on_device=True)
            cupy.cuda.runtime.deviceSynchronize()

        return run

    def states(factor: float) -> np.ndarray:
        result = solver(factor).solve(*columns(*sample(case)[:2]), duration=1.0)
        return np.array(result.time_domain_array[-1]).T[:, None]

    return Route(f"cubie {version('cubie')}", prepare, states, coarse=True)


PEERS: dict[str, list[Callable[[Case], Route]]] = {
    "A": [torchode_route],
    "B": [gradsolve_replay, torchode_route],
    "C": [gradsolve_kernel, cubie_route, torchode_route],
    "D": [gradsolve_replay],
    "E": [gradsolve_replay],
}
