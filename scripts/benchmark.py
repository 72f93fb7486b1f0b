"""Time ude against jit(vmap(diffrax)) and other solvers, at equal achieved error.

It runs on JAX's default device; JAX_PLATFORMS=cpu keeps it on the CPU. docs/performance.md
describes the cases and the method.
"""

import argparse
import json
import platform
from collections.abc import Iterator
from pathlib import Path

import diffrax
import jax
from benchmarks import (
    beyond_odes,
    cases,
    compare,
    first_answer,
    models,
    neuron,
    own_loop,
    plots,
    precision,
    scaling,
    stock,
    switching,
    training,
)

from ude.kernel.runtime import thread_limit

PARTS = {
    "A": "Lorenz UDE, forward",
    "B": "Lorenz UDE, loss and gradient",
    "C": "plain Lorenz, a million trajectories",
    "D": "one trajectory, one training step",
    "D100": "the same, with 100 steps in each call",
    "E": "stiff Robertson UDE, loss and gradient",
    "F": "both engines over network widths",
    **dict.fromkeys(cases.NETWORKS, "a wide network or a field, loss and gradient"),
    **dict.fromkeys(models.MODELS, "one of the usual models, loss and gradient"),
    "switches": "bouncing balls and a ReLU network, beside their smooth twins",
    "sizes": "A and B over ensemble sizes",
    "stock": "first and later calls of B and the networks, with both libraries' defaults",
    "fit": "ude.fit of a 2x64 network, beside a plain diffrax and optax script",
    "loop": "ude.fit of the Lorenz ensemble, beside a user's own loop over ude.solve_ensemble",
    "commands": "ude train of three small models, from an empty cache and again",
    "growth": "time and memory over N and steps",
    "memory": "an ensemble whose work exceeds a GPU's memory",
    "slow": "one slow or failing trajectory among 1,000",
    "neuron": "the attractors of examples/neuron.py",
    "precision": "the stiff test set; needs --reference",
}


def run(part: str, options: argparse.Namespace) -> Iterator[compare.Row]:
    gpu = jax.default_backend() == "gpu"
    if part == "F":
        yield from compare.over_widths(options.n or (10_000 if gpu else 256), options.widths)
    elif part == "sizes":
        yield from compare.over_sizes(cases.case("A"), 10_000 if gpu else 100)
        yield from compare.over_sizes(cases.case("B"), 1_000_000 if gpu else 100_000)
    elif part == "switches":
        yield from switching.costs()
    elif part == "neuron":
        yield from neuron.sweep((0 if gpu else 1024) if options.n is None else options.n)
    elif part == "precision":
        with jax.enable_x64():
            yield from precision.work_precision(options.reference)
    elif part in beyond_odes.PARTS:
        yield from beyond_odes.PARTS[part](models.model_case(part, gpu))
    elif part in models.MODELS:
        yield from compare.against_baseline(models.model_case(part, gpu), False, not options.quick)
    elif part == "commands":
        yield from first_answer.commands(options.against)
    elif part == "loop":
        yield from own_loop.to_equal_error(options.n or 10_000)
    elif part == "fit":
        yield from training.to_equal_error(options.n or 10_000)
    elif part in ("stock", "growth", "memory", "slow"):
        parts = {
            "stock": stock.side_by_side,
            "growth": scaling.growth,
            "memory": scaling.past_device_memory,
            "slow": scaling.one_slow_trajectory,
        }
        yield from parts[part]()
    else:
        case = cases.network_case(part, gpu) if part in cases.NETWORKS else cases.case(part)
        with jax.enable_x64(case.dtype == "float64"):
            yield from compare.against_baseline(case, options.peers, not options.quick)


def describe(row: compare.Row) -> str:
    head = f"{row['case']:<14} {row.get('n', ''):>8} {row['route']:<54}"
    if "not_run" in row:
        return f"{head} not run: {row['not_run']}"
    formats = {
        "ratio": "{:.2f}x",
        "error": "error {:.1e}",
        "gradient_error": "gradient {:.1e}",
        "first_seconds": "first call {:.1f} s",
        "rtol": "rtol {:.1e}",
        "share_of_peak": "{:.0%} of peak",
        "peak_megabytes": "{} MB",
        "auto": "(auto's choice)",
        "baseline": "(baseline)",
    }
    notes = [text.format(row[key]) for key, text in formats.items() if row.get(key)]
    return f"{head} {row['seconds'] * 1e3:>11.3f} ms  {'  '.join(notes)}"


def main() -> None:
    listing = "\n".join(f"  {name:<12} {text}" for name, text in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"parts:\n{listing}",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", default=["A", "B"], help="default: A B")
    parser.add_argument(
        "--peers", action="store_true", help="also time the peers that are installed"
    )
    parser.add_argument("--quick", action="store_true", help="try one diffrax setting only")
    parser.add_argument("--n", type=int, help="trajectories in the parts F, fit, loop and neuron")
    parser.add_argument(
        "--widths", type=int, nargs="+", default=[16, 32, 64, 128, 256, 384, 512, 1024]
    )
    parser.add_argument("--reference", type=Path, help="JSON with the test set's end states")
    parser.add_argument("--against", type=Path, help="another checkout, for the part commands")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    if "precision" in options.parts and not options.reference:
        parser.error("the part precision needs --reference")

    device = jax.devices()[0].device_kind
    if jax.default_backend() == "cpu":
        device = f"{thread_limit()} CPU cores ({platform.machine()})"
    versions = {"jax": jax.__version__, "diffrax": diffrax.__version__}
    print(device, versions, flush=True)
    options.out.mkdir(parents=True, exist_ok=True)
    rows = []
    for part in options.parts:
        for row in run(part, options):
            print(describe(row), flush=True)
            rows.append(row)
            results = {"device": device, **versions, "rows": rows}
            (options.out / "results.json").write_text(json.dumps(results, indent=1))
    if set(options.parts) & set("ABCDE"):
        plots.plot_ratios({device: rows}, options.out / "ratios.png")
    if "precision" in options.parts:
        plots.plot_precision(rows, options.out / "work-precision.png")


if __name__ == "__main__":
    main()
