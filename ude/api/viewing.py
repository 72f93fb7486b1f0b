"""From a fit and its data to the plain arrays that tables and plots read."""

import functools
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from ude.api.outcome import Outcome
from ude.data.dataset import Dataset
from ude.data.first import first_observations
from ude.fitting.problem.density import pairs_of
from ude.fitting.problem.parameter_layout import networks
from ude.fitting.problem.transitions import forecast_rows
from ude.fitting.results.checks import (
    PopulationCheck,
    check_population,
    limits_of,
    scaled_residuals,
)
from ude.fitting.results.predict import Prediction, aligned
from ude.fitting.results.terms import Calls, calls_along, networks_of, term_at
from ude.report.learned import LearnedOutput, survey
from ude.report.view import MOST_CURVES, Curve, Size, Split, View, most_shown, spaced
from ude.runs.resolved import to_yaml

_CURVE_POINTS, _MOST_POINTS = 400, 2000
_MOST_HIDDEN, _MOST_OUTPUTS = 12, 12


def model_name(outcome: Outcome) -> tuple[str, str]:
    """The module and the name of the model's class or function."""
    model = outcome.record.model
    kind = model if hasattr(model, "__qualname__") else type(model)
    return kind.__module__, kind.__qualname__


def config_of(outcome: Outcome) -> str:
    """For a fit that was made in Python, a record that describes it but cannot run it."""
    if outcome.origin:
        return outcome.origin.text
    solver = outcome.record.task.solver
    return "# This fit was made in Python. Open it with ude.load(folder, model=...).\n" + to_yaml(
        {
            "model": {"python": ":".join(model_name(outcome))},
            "data": {"path": "data.csv", "time": "t"}
            | ({} if outcome.data.single else {"id": "id"}),
            "fit": {"loss": outcome.record.loss},
            "solver": {"rtol": float(solver.rtol), "precision": solver.precision},
        }
    )


class Viewer:
    """Runs the solves behind a view, each when it is first needed."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome, record = outcome, outcome.record
        given = {"train": outcome.data, "test": outcome.test}
        self.data = {k: aligned(v, record.columns) for k, v in given.items() if v is not None}
        self.args = {"train": None, "test": outcome.test_args}
        self.warmup = {"train": 0, "test": outcome.warmup}
        hidden = [i for i, name in enumerate(record.states) if name not in record.columns]
        direct = record.task.layout.system.plan.direct
        totals = {f"{name}.total" for name in record.columns}
        hidden = [record.states[i] for i in hidden if i not in direct]
        self.hidden = [name for name in hidden if name not in totals][:_MOST_HIDDEN]
        if outcome.origin and record.posterior is not None:
            own = outcome.origin.setup.config.document.data["model"].get("define") or ()
            system = outcome.origin.setup.parts.equations.system
            delayed = system.graph.depends("delay")
            shown = (k for k, node in system.defined if k in own and not delayed[node])
            self.hidden += [name for name in shown if name not in record.columns][:_MOST_HIDDEN]
        self.measured = not record.task.loss.likelihood.stepwise
        plain = "test" in self.data and not outcome.warmup and outcome.test_args is None
        self.continued = plain and _continues(self.data["train"], self.data["test"])

    @functools.cached_property
    def predictions(self) -> dict[str, Prediction]:
        return {
            split: self.outcome.predict(data, args=self.args[split], warmup=self.warmup[split])
            for split, data in self.data.items()
        }

    def view(self) -> View:
        outcome, record = self.outcome, self.outcome.record
        name = outcome.origin.name if outcome.origin else model_name(outcome)[1].split(".")[-1]
        return View(
            name=name,
            summary=outcome.summary(),
            config=config_of(outcome),
            time=outcome.axes["time"],
            id=outcome.axes["id"],
            columns=list(record.columns),
            hidden=self.hidden,
            single=outcome.data.single,
            continued=self.continued,
            size=self._size(),
            history=list(record.history),
            splits={split: self._split(split) for split in self.data},
            learn=self._terms,
            trace=self.trace,
            unit=outcome.data.calendar[1] if outcome.data.calendar else 1.0,
            measured=self.measured,
            simulate=self._check,
        )

    def _check(self) -> PopulationCheck | None:
        record = self.outcome.record
        usable = record.pool_limits is not None and self.measured
        return check_population(record, self.data["train"]) if usable else None

    def _split(self, split: str) -> Split:
        data, predicted = self.data[split], self.predictions[split].columns
        owner = np.repeat(np.arange(len(data)), [len(t) for t in data.ts])
        early = np.arange(len(owner)) - np.searchsorted(owner, owner) < self.warmup[split]
        if self.outcome.record.task.loss.likelihood.stepwise:
            predicted = self.outcome.predict(data, args=self.args[split], scored=True).columns
            early = np.isfinite(np.concatenate(forecast_rows(data).ys)).sum(axis=1) == 0
        arrays = (np.concatenate(each) for each in (data.ts, data.ys, predicted))
        record, scaled, origins = self.outcome.record, None, None
        if self.measured and record.posterior is not None:
            scaled = scaled_residuals(record, data, self.predictions[split])
        sides = limits_of(record, data)[1] if record.task.loss.noise else None
        if data.calendar is not None and not data.restarts:
            epochs = np.zeros(len(data)) if data.epochs is None else data.epochs
            origins = data.calendar[0] + data.calendar[1] * epochs
        return Split(list(data.ids), owner, *arrays, early, scaled, origins, sides)  # pyright: ignore[reportCallIssue]

    def _size(self) -> Size:
        record, data = self.outcome.record, self.data["train"]
        layout = record.task.layout
        # A start that is copied from an observation fits that one exactly, as a parameter would.
        columns = sorted({c for c in layout.system.plan.from_data if c is not None})
        copied = int((data.first == first_observations(data))[:, columns].sum())
        copied *= not record.task.loss.likelihood.stepwise  # There the first row is not scored.
        weights = layout.shared - layout.physical
        for network in networks(layout.system):
            unused = network.coefficients is not None and not np.any(network.scales.factors)
            weights -= network.sizes[-1] * unused
        pooled = int(layout.pooled.sum())
        total = layout.physical + weights + layout.per_trajectory * len(data) + pooled
        effective = record.freedom
        if record.pool_limits is not None:
            # The trajectories' pooled values are integrated out of the likelihood.
            loss, pairs = record.task.loss, len(pairs_of(layout)[0])
            noises = len(record.noise) if loss.likelihood.noise == "column" else bool(record.noise)
            effective = total - pooled * (len(data) - 1) + pairs + noises * (not loss.noise)
        elif effective is None and not weights and not pooled:
            effective = total
        elif effective is not None:
            effective += sum(slot.role == "noise" for slot in layout.slots)
        return Size(total + copied, weights, None if effective is None else effective + copied)

    def _dense(
        self, split: str, ids: list[str], points: int, rows_only: bool = False
    ) -> tuple[Dataset, PyTree]:
        """Some trajectories on a fine grid of times, to the end of any forecast."""
        data, args = self.data[split], self.args[split]
        place = {id: row for row, id in enumerate(data.ids)}
        rows = np.array([place[id] for id in ids])
        args = args if data.single else jax.tree.map(lambda a: np.asarray(a)[rows], args)
        data = data.take(rows)
        if self.warmup[split]:
            return data, args
        test = self.data["test"] if self.continued else data
        ends = dict(zip(test.ids, (t[-1] for t in test.ts), strict=True))
        points = min(max(points, 2 * max(map(len, data.ts))), 5 * points)
        each = zip(data.ids, data.t0, data.ts, strict=True)
        times = [np.linspace(t0, ends.get(id, t[-1]), points) for id, t0, t in each]
        plan = self.outcome.record.task.layout.system.plan
        if rows_only and (plan.totals or plan.regressors):
            # An integral since the row before, or a row's own noise, has no value between rows.
            later = dict(zip(test.ids, test.ts, strict=True))
            times = [
                np.union1d(t, later.get(id, t)) for id, t in zip(data.ids, data.ts, strict=True)
            ]
        data = data.at(times)
        # Repeats make up the usual number, so that one compiled program serves every call.
        room = most_shown(1 if self.continued else len(self.data), len(data.columns))
        usual = min(room, max(map(len, self.data.values())))
        if data.single or len(data) >= usual:
            return data, args
        rows = np.arange(usual) % len(data)
        return data.take(rows), jax.tree.map(lambda a: a[rows], args)

    def trace(self, split: str, ids: list[str]) -> dict[str, Curve]:
        if split not in self.data:
            return {}
        data, args = self._dense(split, ids, _CURVE_POINTS, True)
        bands = "observations" if self.measured else True
        run = self.outcome.predict(data, args=args, warmup=self.warmup[split], bands=bands)
        found, record = {}, self.outcome.record
        names = [*record.columns, *record.states] if run.bands is None else run.bands.names
        c = len(record.columns)
        shown = [*range(c), *(names.index(name, c) for name in self.hidden)]
        for i, id in enumerate(ids):
            if run.bands is None:
                values = np.hstack([run.columns[i], run.states[i]])[:, shown]
                band = np.full((2, *values.shape), np.nan)
            else:
                values, *ends = (each[i][:, shown] for each in run.bands[1:])
                band = np.array(ends)
            keep = slice(None, None, (len(values) - 1) // _MOST_POINTS + 1)
            found[id] = Curve(data.ts[i][keep], values[keep], band[0, keep], band[1, keep])
        return found

    def _calls(self, split: str) -> tuple[dict[str, Calls], np.ndarray]:
        """With the time of each trajectory's last row in this split."""
        data = self.data[split]
        ids = spaced(data.ids, 200)
        dense, args = self._dense(split, ids, _CURVE_POINTS if len(ids) <= MOST_CURVES else 50)
        last = dict(zip(data.ids, (t[-1] for t in data.ts), strict=True))
        return calls_along(self.outcome.record, dense, args=args), np.array(
            [last[id] for id in dense.ids]
        )

    def _terms(self) -> list[LearnedOutput]:
        record, found = self.outcome.record, []
        if not networks_of(record.task.layout.system):
            return []
        paths, last = self._calls("train")
        # After a warm-up, a test path does not start where the fitted one would.
        apart = "test" in self.data and not self.continued and not self.warmup["test"]
        others = self._calls("test")[0] if apart else {}
        for name, calls in paths.items():
            early = calls.ts <= last[calls.trajectory]
            test = others[name].inputs if name in others else calls.inputs[~early]
            labels, used = self._labels(name, calls)

            def outputs(count: int, name: str = name, used: Any = used) -> Mapping[int, str]:
                shown = list(range(count) if used is None else used)[:_MOST_OUTPUTS]
                return {o: name + f"[{o}]" * (count > 1) for o in shown}

            evaluate = functools.partial(term_at, record, name)
            found += survey(evaluate, calls.inputs[early], test, labels, outputs)
        return found

    def _labels(self, name: str, calls: Calls) -> tuple[list[str], list[int] | None]:
        """Names for a network's inputs and, if that is known, which outputs the model uses."""
        origin = self.outcome.origin
        if origin is not None and not origin.setup.parts.is_python:
            return origin.setup.parts.equations.system.graph.calls(name)
        known = [*zip(self.outcome.record.states, calls.states.T, strict=True)]
        known.append((self.outcome.axes["time"], calls.ts))
        return [_input_name(i, x, known) for i, x in enumerate(calls.inputs.T)], None


def _input_name(i: int, x: np.ndarray, known: list[tuple[str, np.ndarray]]) -> str:
    """Python code does not say what it passes to a network, but the values may show it."""
    for name, values in known:
        if np.array_equal(values, x):
            return name
    for name, values in known:
        if np.ptp(values) and np.ptp(x) and abs(np.corrcoef(values, x)[0, 1]) > 1 - 1e-10:
            return f"{name}, rescaled"
    return f"input {i}"


def _continues(train: Dataset, test: Dataset) -> bool:
    """Whether the test rows are later rows of the training trajectories, under the same forcing."""

    def course(data: Dataset, i: int) -> Any:
        doses = {name: (each[i].ts, each[i].amounts) for name, each in data.doses.items()}
        others = [{k: v[i] for k, v in part.items()} for part in (data.inputs, data.covariates)]
        return data.t0[i], np.nan_to_num(data.first[i]), doses, others

    rows = {id: i for i, id in enumerate(train.ids)}
    pairs = [(rows.get(id, -1), i) for i, id in enumerate(test.ids)]
    if not all(row >= 0 and test.ts[i][0] > train.ts[row][-1] for row, i in pairs):
        return False
    # Comparing trees is slow, and one table's trajectories are all split in the same way.
    some = pairs[:: len(pairs) // 100 + 1]
    return all(eqx.tree_equal(course(train, row), course(test, i)) for row, i in some)
