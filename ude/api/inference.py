"""`sample` and `profile`: a fit's uncertainty, beyond the curvature at its optimum."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ude.analysis.inference.profiles import THRESHOLD, Profile, run_profiles
from ude.analysis.inference.target import Target, target_of
from ude.api.petab_result import PetabResult
from ude.api.result import Result, outcome_of, view_of
from ude.core.errors import InputError, UdeError
from ude.data.frames import write_csv
from ude.fitting.devices import stoppable, working_on
from ude.models.source import listing, suggestion
from ude.optim.monitor import Monitor, Progress, finite
from ude.runs import folder, summary

Watch = Callable[[Progress], bool | None]


@contextlib.contextmanager
def _target(result: Result) -> Iterator[Target]:
    if not isinstance(result, Result):
        raise InputError(f"Give what fit, train or load returns, not a {type(result).__name__}.")
    with stoppable(), working_on("gpu" if result.summary["device"] == "gpu" else "cpu", 0):
        if isinstance(result, PetabResult):
            target = result._target()
        else:
            target = target_of(outcome_of(result).record, outcome_of(result).data)
        if not len(target.start):
            raise InputError("The fit estimates nothing.")
        yield target


def check_folder(result: Result, path: Path, name: str, overwrite: bool) -> None:
    """Before the work, too."""
    found, own = folder.read_summary(path), result.summary
    if any(found.get(key) != own[key] for key in ("parameters", "initial", "train")):
        raise InputError(f"{path} holds another fit.\nSave this one first, with result.save.")
    if (path / name).exists() and not overwrite:
        raise InputError(f"{path / name} exists.\nReplace it with --overwrite (overwrite=True).")


def _save(result: Result, path: Path, name: str, facts: Any, table: Any, overwrite: bool) -> Path:
    """The numbers go first, so a fault in the plots cannot lose them."""
    from ude.report.inference import sections
    from ude.report.pages import fit_page

    check_folder(result, path, name, overwrite)
    files = {name: folder.to_json(facts), f"{Path(name).stem}.csv": lambda f: write_csv(table, f)}
    folder.write_files(path, files)
    view = view_of(result)
    title = view.name if folder.read_state(path).get("name") else path.resolve().name
    report = fit_page(dataclasses.replace(view, name=title), sections(path, {name: facts}))
    folder.write_files(path, {"report.html": report})
    return path / name


class Samples:
    """Draws from a fit's posterior. Printing it shows their summary. It comes from `sample`."""

    def __init__(self, result: Result, chains: Any, monitor: Monitor) -> None:
        from ude.analysis.inference.sampling import diagnose

        self._result, self._statistics = result, chains.statistics
        self.draws: dict[str, np.ndarray] = dict(chains.values)
        """By name, `(chains, draws)`. The weights and the ids' own values have a further axis."""
        scalars = {name: x for name, x in self.draws.items() if x.ndim == 2}
        checked = np.stack([*scalars.values(), chains.statistics["lp"]], axis=-1)
        with monitor.running("diagnostics"):
            r_hat, sizes = diagnose(checked)
        self.summary: dict[str, Any] = {
            "format": folder.FORMAT,
            "chains": checked.shape[0],
            "draws": checked.shape[1],
            "divergences": int(chains.statistics["diverging"].sum()),
            "seconds": monitor.seconds,
            "parameters": {
                name: _described(x) | {"r_hat": finite(r), "ess": finite(size)}
                for (name, x), r, size in zip(scalars.items(), r_hat, sizes, strict=False)
            },
        }
        """The contents of `posterior.json`."""
        names = np.array([*scalars, "the log density"])
        doubts = {
            "The chains disagree about {} (R-hat above 1.01), so do not trust their intervals. "
            "Draw more, or give priors or bounds to what the data leave open.": ~(r_hat <= 1.01),
            "There are fewer than 100 effective draws of {}. Draw more.": ~(sizes >= 100),
        }
        notes = [
            text.format(listing(names[bad].tolist())) for text, bad in doubts.items() if bad.any()
        ]
        if count := self.summary["divergences"]:
            notes.append(f"{count} steps diverged, so the draws may miss a part of the posterior.")
        if monitor.stopped:
            notes.append("The sampler was stopped early.")
        self.summary["notes"] = notes

    def __repr__(self) -> str:
        facts = self.summary
        first = (
            f"{facts['chains']} chains of {facts['draws']:,} draws, with {facts['divergences']} "
            f"divergences: {facts['seconds']['compile']:.1f} s compiling, "
            f"{facts['seconds']['fit']:.1f} s sampling."
        )
        return "\n\n".join([first, str(summary.posterior_table(facts)), *facts["notes"]])

    def to_frame(self) -> pd.DataFrame:
        """One row for each draw."""
        chain, draw = np.indices(self._statistics["lp"].shape).reshape(2, -1)
        columns: dict[str, Any] = {".chain": chain, ".draw": draw}
        for name, x in self.draws.items():
            each = enumerate(x.reshape(len(chain), -1).T)
            columns |= {name + f"[{i}]" * (x.ndim > 2): column for i, column in each}
        return pd.DataFrame(columns | {f".{k}": x.ravel() for k, x in self._statistics.items()})

    def to_arviz(self) -> Any:
        """With the groups `posterior` and `sample_stats`. It needs the package arviz."""
        try:
            import arviz  # pyright: ignore[reportMissingImports]
        except ImportError:
            raise UdeError("This needs ArviZ.\nInstall it with: pip install arviz") from None
        groups: Any = {"posterior": self.draws, "sample_stats": self._statistics}
        return arviz.from_dict(**groups) if arviz.__version__ < "1" else arviz.from_dict(groups)

    def save(self, path: "str | os.PathLike[str]", *, overwrite: bool = False) -> Path:
        """Add `posterior.json` and `posterior.csv` to the fit's run folder, and to its report."""
        given = folder.POSTERIOR, self.summary, self.to_frame(), overwrite
        return _save(self._result, Path(path), *given)


def _described(x: np.ndarray) -> dict[str, Any]:
    edges = np.histogram_bin_edges(np.quantile(x, (0.002, 0.998)), 24)
    return {
        "mean": finite(x.mean()),
        "sd": finite(x.std(ddof=1)),
        "median": float(np.median(x)),
        "interval": np.quantile(x, (0.025, 0.975)).tolist(),
        "edges": edges.tolist(),
        "counts": [np.histogram(chain, edges)[0].tolist() for chain in x[:8]],
    }


def sample(
    result: Result,
    *,
    chains: int = 4,
    draws: int = 1000,
    warmup: int = 300,
    seed: int = 0,
    progress: Watch | None = None,
) -> Samples:
    """Draw from the posterior of a fit, networks and noise included, by the No-U-Turn sampler.

    Args:
        chains, draws: How many chains run side by side, and how many draws each keeps.
        warmup: The steps before those, which tune the sampler.
        progress: As in `fit`. If it returns True, the draws so far are kept.
    """
    from ude.analysis.inference.sampling import run_chains

    given = {"chains": (chains, 1), "draws": (draws, 10), "warmup": (warmup, 20), "seed": (seed, 0)}
    for name, (value, least) in given.items():
        if not (isinstance(value, int | np.integer) and value >= least):
            raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    with _target(result) as target:
        monitor = Monitor(progress)
        return Samples(result, run_chains(target, chains, draws, warmup, seed, monitor), monitor)


class Profiles:
    """A fit's profile likelihoods. Printing it shows their intervals. It comes from `profile`."""

    def __init__(self, result: Result, found: dict[str, Profile], gain: float) -> None:
        self._result, notes = result, []
        self.intervals = {name: each.interval for name, each in found.items()}
        """By name, the 95 % interval. An end that the data do not set is None."""
        if open_ended := [name for name, ends in self.intervals.items() if None in ends]:
            notes.append(f"On one side or both, the data do not limit {listing(open_ended)}.")
        if gain > 0.1:
            notes.append(
                f"A profile met a better fit, by {gain:.3g} in log-likelihood. The intervals count "
                "from that one. Fit again, with more starts or with other guesses."
            )
        plain = {
            name: {
                k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in each._asdict().items()
            }
            for name, each in found.items()
        }
        self.summary: dict[str, Any] = {
            "format": folder.FORMAT,
            "threshold": THRESHOLD,
            "parameters": plain,
            "notes": notes,
        }
        """The contents of `profiles.json`."""

    def __repr__(self) -> str:
        return "\n\n".join([str(summary.profile_table(self.summary)), *self.summary["notes"]])

    def to_frame(self) -> pd.DataFrame:
        """One row for each point: its parameter, value, loss in log-likelihood and optimum."""
        rows = [
            (name, *point)
            for name, each in self.summary["parameters"].items()
            for point in zip(each["values"], each["losses"], each["branches"], strict=True)
        ]
        return pd.DataFrame(rows, columns=pd.Index(["name", "value", "loss", "optimum"]))

    def save(self, path: "str | os.PathLike[str]", *, overwrite: bool = False) -> Path:
        """Add `profiles.json` and `profiles.csv` to the fit's run folder, and to its report."""
        given = folder.PROFILES, self.summary, self.to_frame(), overwrite
        return _save(self._result, Path(path), *given)


def profile(
    result: Result, names: Sequence[str] | None = None, *, progress: Watch | None = None
) -> Profiles:
    """Find the profile likelihood and its 95 % interval for each parameter of a fit.

    Args:
        names: The parameters; by default all, with the noise levels and the populations' sds.
        progress: As in `fit`.
    """
    with _target(result) as target:
        names = [names] if isinstance(names, str) else list(dict.fromkeys(names or target.profiled))
        for name in (name for name in names if name not in target.profiled):
            fix = suggestion(str(name), target.profiled, "Choices")
            raise InputError(f'"{name}" is not a value that can be profiled.\n{fix}')
        if not names:
            raise InputError("The fit has no parameter to profile.")
        return Profiles(result, *run_profiles(target, names, Monitor(progress)))
