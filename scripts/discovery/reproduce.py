"""Reproduces the figures on discovery in docs/results.md.

python scripts/discovery/reproduce.py [STUDY ...] [--odebench FILE] [--runs N] [--keep FOLDER]
"""

import argparse
import collections
import tempfile
import time
from pathlib import Path

import numpy as np
import odebench
import predator_prey
from keeping import fitted

import ude
from ude.api.discovery import Discovery
from ude.runs.config import read_config
from ude.runs.setup import prepare

SEIR = Path(__file__).resolve().parents[2] / "configs" / "seir.yaml"


def timed(result: ude.Result) -> tuple[Discovery, float]:
    began = time.process_time()
    return ude.discover(result), time.process_time() - began


def lotka_volterra(options: argparse.Namespace) -> None:
    rows = collections.defaultdict(list)
    for seed in range(options.seed, options.seed + options.runs):
        for level in predator_prey.LEVELS:
            data = predator_prey.make_data(level, seed)
            path = options.keep / f"lv-{level}-{seed}"
            result, fitting = fitted(path, predator_prey.make_model(), data)
            found, seconds = timed(result)
            exact = found[0].form == {"U[0]": "c1*x*y", "U[1]": "c2*x*y"}
            limits = [found[0].intervals.get(name) or (0, 0) for name in ("c1", "c2")]
            held = np.mean([a < c < b for c, (a, b) in zip((-0.9, 0.8), limits, strict=True)])
            sure = found.verdict == "found"
            rows[level].append((exact, exact * held, sure and not exact, fitting, seconds))
            if not exact:
                print(f"  level {level}, seed {seed}: {found.verdict}, {found[0].text}")
    for level, each in rows.items():
        exact, held, wrong, *_ = np.sum(each, axis=0)
        fitting, seconds = np.median(each, axis=0)[3:]
        print(
            f"noise {level:.1%}: {exact:.0f} of {options.runs} exact, {held / max(exact, 1):.1%} "
            f"of their intervals hold the truth, {wrong:.0f} wrong without a warning; median CPU "
            f"{fitting:.1f} s to fit and {seconds:.1f} s to discover"
        )


def no_term(options: argparse.Namespace) -> None:
    verdicts = collections.Counter()
    for seed in range(10):
        model, data = predator_prey.make_model(complete=True), predator_prey.make_data(0.01, seed)
        verdicts[
            ude.discover(fitted(options.keep / f"none-0.01-{seed}", model, data)[0]).verdict
        ] += 1
    print(f"nothing missing: {dict(verdicts)}")


def cases(options: argparse.Namespace) -> list[odebench.Case]:
    if options.odebench is None:
        raise SystemExit("Give --odebench, the path of ODEFormer's strogatz_extended.json.")
    every = odebench.read_cases(options.odebench)
    return [case for case in every if not options.systems or case.id in options.systems]


def ude_on_odebench(options: argparse.Namespace) -> None:
    recovered = []
    for case in cases(options):
        ys = odebench.simulate(case, 0)
        setup = prepare(read_config(odebench.write_config(case, ys, options.keep)))
        path = options.keep / f"odebench-{case.id}-0"
        found, seconds = timed(fitted(path, setup.parts.model, setup.data, **setup.problem())[0])
        recovered.append(odebench.is_recovered(case, found[0], ys))
        word = "yes" if recovered[-1] else "NO "
        print(f"{case.id:3} {word} {case.term}  ->  {found[0]}  ({found.verdict}, {seconds:.0f} s)")
    print(f"ude recovers {sum(recovered)} of {len(recovered)}")


def sindy_on_odebench(options: argparse.Namespace) -> None:
    import sindy

    every = cases(options)
    recovered = [case.id for case in every if sindy.recovers(case, odebench.simulate(case, 0))]
    print(f"PySINDy recovers {len(recovered)} of {len(every)}: {recovered}")


def seir(options: argparse.Namespace) -> None:
    universal = ude.train(SEIR)
    found = ude.discover(universal)
    print(found)
    neural = ude.train(Path(__file__).with_name("seir_neural.yaml"))
    for name, result in (("UDE", universal), ("discovered", found.result), ("neural ODE", neural)):
        scores = result.summary
        print(
            f"{name}: RMSE {scores['train']['rmse']:.4g} to day 21, {scores['test']['rmse']} after"
        )


STUDIES = {
    "lotka-volterra": lotka_volterra,
    "no-term": no_term,
    "odebench": ude_on_odebench,
    "sindy": sindy_on_odebench,
    "seir": seir,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", help=f"from {', '.join(STUDIES)}; by default all")
    parser.add_argument("--odebench", type=Path, help="ODEBench's strogatz_extended.json")
    parser.add_argument("--systems", type=int, nargs="+", help="only these of ODEBench's ids")
    parser.add_argument("--runs", type=int, default=100, help="at each level of noise")
    parser.add_argument("--seed", type=int, default=0, help="of the first of those runs")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the network fits")
    given = parser.parse_args()
    if unknown := set(given.studies) - set(STUDIES):
        parser.error(f"there is no study {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder:
        given.keep = given.keep or Path(folder)
        given.keep.mkdir(parents=True, exist_ok=True)
        for study in given.studies or STUDIES:
            STUDIES[study](given)
