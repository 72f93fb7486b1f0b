"""Effective draws a second of ude.sample, beside numpyro's NUTS over diffrax.

pip install numpyro
python scripts/fits/sampling.py [CHAINS ...]
"""

import os

# numpyro divides its chains among devices, so each core must be one. ude keeps to the first.
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import sys
import time
from pathlib import Path
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_value

import ude
from ude.analysis.inference.sampling import diagnose

TABLE = Path(__file__).parents[2] / "configs" / "data" / "hare_lynx.csv"
MEDIANS = {
    "alpha": 1.0,
    "beta": 0.05,
    "gamma": 1.0,
    "delta": 0.05,
    "hare(0)": 10.0,
    "lynx(0)": 10.0,
}
"""Of lognormal priors, whose sd is 1."""
WARMUP, DRAWS = 300, 1000


class LotkaVolterra(eqx.Module):
    alpha: Any
    beta: Any
    gamma: Any
    delta: Any

    def __call__(self, t: Any, y: Any, args: Any) -> Any:
        return y * jnp.stack([self.alpha - self.beta * y[1], self.delta * y[0] - self.gamma])


def report(name: str, draws: dict[str, Any], seconds: float, compiling: float) -> float:
    values = np.stack([draws[key] for key in MEDIANS], axis=-1)
    r_hat, sizes = diagnose(values)
    print(
        f"{name}: {seconds:.2f} s after {compiling:.0f} s of compiling, "
        f"least effective size {sizes.min():.0f}, R-hat {r_hat.max():.3f}, "
        f"{sizes.min() / seconds:.0f} a second. Means: {np.round(values.mean((0, 1)), 4)}",
        flush=True,
    )
    return sizes.min() / seconds


def peer(
    data: ude.Dataset, start: dict[str, float], count: int, forward: bool, parallel: bool
) -> float:
    ts, logs = jnp.asarray(data.ts[0] - data.ts[0][0]), np.log(data.ys[0])

    def model() -> None:
        x = [numpyro.sample(k, dist.LogNormal(np.log(v), 1.0)) for k, v in MEDIANS.items()]
        noise = numpyro.sample("noise", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(LotkaVolterra(*x[:4])),
            diffrax.Tsit5(),
            *(ts[0], ts[-1], None, jnp.stack(x[4:])),
            saveat=diffrax.SaveAt(ts=ts),
            stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-8),
            adjoint=diffrax.ForwardMode() if forward else diffrax.RecursiveCheckpointAdjoint(256),
            max_steps=256,
            throw=False,
        )
        numpyro.sample("y", dist.Normal(jnp.log(solution.ys), jnp.exp(noise)), obs=logs)

    first = init_to_value(
        values={k: np.array(v) for k, v in start.items()} | {"noise": np.log([0.22, 0.22])}
    )
    kernel = NUTS(model, dense_mass=True, init_strategy=first, forward_mode_differentiation=forward)

    def chains(key: Any, count: int) -> Any:
        options = {"num_chains": count, "chain_method": "vectorized", "progress_bar": False}
        mcmc = MCMC(kernel, num_warmup=WARMUP, num_samples=DRAWS, **options)
        mcmc.run(key)
        return mcmc.get_samples(group_by_chain=count > 1)

    key = jax.random.PRNGKey(0)
    if parallel:
        run, key = jax.pmap(lambda key: chains(key, count // 2)), jax.random.split(key, 2)
    else:
        run = jax.jit(lambda key: chains(key, count))
    began = time.perf_counter()
    program = run.lower(key).compile()
    compiled = time.perf_counter()
    draws = {
        k: x.reshape(count, DRAWS, -1)[..., 0] for k, x in jax.device_get(program(key)).items()
    }
    name = f"numpyro, {'forward' if forward else 'reverse'} mode, {1 + parallel} devices"
    return report(name, draws, time.perf_counter() - compiled, compiled - began)


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    data = ude.read_data(TABLE, time="year")
    unknowns = [ude.Parameter(v, min=0, prior=("lognormal", v, 1.0)) for v in MEDIANS.values()]
    for count in map(int, sys.argv[1:] or (4, 16)):
        print(f"{count} chains")
        with jax.default_device(jax.devices()[0]):
            result = ude.fit(LotkaVolterra(*unknowns[:4]), data, y0=unknowns[4:], loss="lognormal")
            found = ude.sample(result, chains=count, warmup=WARMUP, draws=DRAWS)
        ours = report(
            "ude", found.draws, *(found.summary["seconds"][k] for k in ("fit", "compile"))
        )
        start = dict(result.to_frame().set_index("name")["estimate"])
        settings = (True, True), (True, False), (False, False)
        best = max(peer(data, start, count, *each) for each in settings)
        print(f"Ratio to the best of those: {ours / best:.1f}")


if __name__ == "__main__":
    main()
