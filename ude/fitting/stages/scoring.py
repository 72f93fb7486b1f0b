"""Scores a fit beside the physics alone and a naive forecast, and says what they show."""

import copy
import dataclasses

import numpy as np

from ude.core.errors import InputError, UdeError
from ude.core.forcing import Input
from ude.core.solution import Status
from ude.core.splines import sampled
from ude.data.dataset import Dataset
from ude.fitting.distributions import censored
from ude.fitting.likelihoods import BY_COLUMN, check_domain
from ude.fitting.options import Options
from ude.fitting.problem.inverse import Optimum, Problem
from ude.fitting.problem.preparing import guess_of
from ude.fitting.problem.regularisation import Setting, first_setting
from ude.fitting.results.predict import Prediction, aligned, naive, predict, score
from ude.fitting.results.record import MOST_COLUMNS, Fit, Score
from ude.fitting.stages.noise import weights_at
from ude.fitting.stages.state import FitState
from ude.models.source import listing
from ude.optim import collectives
from ude.optim.monitor import Monitor, finite

_DIVERGED = 10.0  # Times the largest size that a hidden state had before.


def check_test(test: Problem, options: Options) -> None:
    check_domain(test.task.loss.kind, test.data)
    if not any(np.isfinite(y[options.warmup :]).any() for y in test.data.ys):
        after = f" after its first {options.warmup} rows (warmup)" if options.warmup else ""
        raise InputError(f"The test data holds no observation{after}.")


def conclude(state: FitState) -> FitState:
    """From here on, a fit that is stopped keeps this estimate."""
    best = state.best
    best.problem.monitor.reached(best.problem.task, best.unknowns, best.setting)
    return state._replace(final=True)


def score_estimate(state: FitState) -> FitState:
    best = state.best
    return state._replace(fit=scored(state, best.problem, best.unknowns, best.setting))


def scored(state: FitState, problem: Problem, z: np.ndarray, setting: Setting) -> Fit:
    fit, runs, shares = record(state, problem, z, setting), problem.run(z), state.shares
    solution = runs[0].solution
    if not any(run.ok.any() for run in runs) and not problem.monitor.should_stop():
        status = Status(int(solution.status[0]))
        raise UdeError(
            "No trajectory could be solved from any start "
            f"({status if status else 'an observable is not finite'}). Check the guesses, the "
            "initial values and the signs in the equations, and bound what must stay positive."
        )
    if state.final:
        fit.optima = np.array([problem.task.layout.to_values(rival.z) for rival in state.rivals])
        fit.optima_losses = [float(rival.loss) for rival in state.rivals]
        fit.optima_layouts = [rival.term and rival.term.layout for rival in state.rivals]
    if state.marginal is not None:
        fit.log_likelihood, _, fit.pool_limits = state.marginal
    fit.engine, fit.reason, fit.method = solution.engine, solution.reason, solution.method
    _add_scores(fit, state, shares.given.place(problem) if shares else problem)
    fit.train = _of_all_hosts(fit.train) if shares and shares.apart else fit.train
    if not (fit.task.loss.noise or fit.task.loss.is_tempered):
        fit.weight = weights_at(problem, z, fit.weight)
    return fit


def record(state: FitState, problem: Problem, z: np.ndarray, setting: Setting | None = None) -> Fit:
    """The estimates alone. It takes no solve."""
    problem = state.shares.given.place(problem) if state.shares else problem
    task, options, layout = problem.task, problem.options, problem.task.layout
    z = z.copy()
    if layout.per_trajectory:
        middle = np.median(z[layout.head :].reshape(task.count, -1), axis=0)
        z[layout.shared : layout.head] = np.where(
            layout.pooled, z[layout.shared : layout.head], middle
        )
    low, high = (layout.expand(layout.each(lambda s, i=i: s.bounds[i]), task.count) for i in (0, 1))
    reached = [z <= layout.bounds(task.count)[0], z >= layout.bounds(task.count)[1]]
    setting = first_setting(task) if setting is None else setting
    return Fit(
        task=task.but(batches=(), loss=dataclasses.replace(task.loss, exact=False)),
        values=np.select(reached, [low, high], layout.to_values(z)),
        weight=np.ones_like(setting.weight) if task.loss.noise else setting.weight,
        pool=setting.pool,
        lowest=_lowest(problem),
        ids=problem.data.ids,
        inputs=tuple(problem.data.inputs),
        args=problem.args if state.keep_args else None,
        chosen_solver=(options.method, options.max_steps),
        loss="custom" if callable(options.loss) else BY_COLUMN if task.loss.noise else options.loss,
        seed=int(options.seed),
        device=state.device,
    )


def _lowest(problem: Problem) -> np.ndarray:
    codes = problem.data.censored and np.concatenate(problem.data.censored)
    ys, sides = censored(problem.task.loss.noise, np.concatenate(problem.data.ys), codes)
    least = np.fmin.reduce(ys, axis=0, initial=np.inf)
    return np.where((sides < 0).any(axis=0) & (least >= 0), np.inf, least)


def _of_all_hosts(mine: Score) -> Score:
    sse = 0.0 if not mine.points else np.inf if mine.squares is None else mine.squares
    sse, points, failed = collectives.total((sse, mine.points, mine.failed))
    return Score(finite(sse) if points else None, int(points), int(failed))


def _add_scores(fit: Fit, state: FitState, problem: Problem) -> None:
    test, test_args, learned = state.test, state.test_args, state.learned
    data, monitor, warmup = problem.data, problem.monitor, problem.options.warmup
    monitor = None if monitor.stopped else monitor  # A stop must not cut a warm-up short.
    trained = predict(fit, data, monitor=monitor, scored=True)
    fit.train = score(trained.columns, data, fit.loss)
    fit.notes += _failures(fit.train, len(data), "training")
    if state.final and state.best.objective.nodes:
        fit.notes.append(
            "The system magnifies small errors so fast that no single run can follow the data. It "
            "was fitted in linked segments; the scores are those of a free run, which departs."
        )
    if fit.task.loss.likelihood.stepwise:
        fit.notes.append(
            "The scores are those of forecasts from each row to the next. Predictions follow the "
            "drift alone, from the first row."
        )
    fit.notes += _start(fit, data, trained)
    if state.final and monitor is not None:
        fit.notes += _interpolation(fit, data, trained, monitor)
    fit.has_physics, found = _has_physics(state.physics), state.physics
    if learned is not None:
        fit.weight_decay, fit.held_out = learned.decay, learned.scores
        if learned.simple:
            fit.notes.append(
                f"A simple term explains the data: {learned.simple}. Layers added nothing."
            )

    def shown(scores: dict[str, Score]) -> dict[str, Score]:
        return {
            k: v for k, v in scores.items() if k == "naive" or (k == "physics" and fit.has_physics)
        }

    if test is None:
        others = shown(fit.held_out)
        fit.notes += _compare(fit.held_out.get("model"), others, "the held-out training data")
        return
    test = aligned(test, fit.columns)
    forecast = predict(fit, test, args=test_args, warmup=warmup, monitor=monitor, scored=True)
    fit.test = score(forecast.columns, test, fit.loss, warmup)
    fit.notes += _failures(fit.test, len(test), "test")
    if found is not None:
        physics = record(state, found.problem, found.unknowns, found.setting)
        alone = predict(physics, test, args=test_args, warmup=warmup, monitor=monitor, scored=True)
        fit.baselines["physics"] = score(alone.columns, test, fit.loss, warmup)
    fit.baselines["naive"] = naive(data, test, fit.loss, warmup)
    fit.notes += _compare(fit.test, shown(fit.baselines), "the test data") + _diverged(
        fit, trained, forecast
    )


def _has_physics(alone: Optimum | None) -> bool:
    """Whether any state moves with the networks switched off, at its estimates or its guesses."""
    if alone is None:
        return True
    points = alone.unknowns, guess_of(alone.problem.task)
    runs = (run for z in points for run in alone.problem.run(z))
    return any(np.any(np.nan_to_num(run.solution.ys - run.start[:, None], nan=1)) for run in runs)


def _failures(found: Score, count: int, split: str) -> list[str]:
    if not found.failed:
        return []
    rest = found._replace(failed=0).rmse
    return [
        f"{found.failed} of {count} {split} trajectories could not be solved, or have no usable "
        f"prediction, so there is no {split} score."
        + ("" if rest is None else f" The others alone have an RMSE of {rest:.4g}.")
    ]


def _by_column(found: Score) -> dict[str, float]:
    """Each column's error, if there are a few."""
    known = {name: error for name, error in (found.columns or {}).items() if error is not None}
    return known if 1 < len(known) <= MOST_COLUMNS else {}


def _text(found: Score) -> str:
    error = "no score" if found.rmse is None else f"RMSE {found.rmse:.4g}"
    if each := _by_column(found):
        error = "RMSE " + ", ".join(f"{error:.4g} in {name}" for name, error in each.items())
    return error + (f", {found.failed} failed" if found.failed else "")


def _compare(model: Score | None, others: dict[str, Score], where: str) -> list[str]:
    if model is None:
        return []
    names = {"physics": "the physics alone", "naive": "a naive forecast"}

    def verb(other: Score) -> str:
        if model.failed == other.failed > 0:
            return "fails as often as"
        ours, theirs = _by_column(model), _by_column(other)
        if ours and ours.keys() == theirs.keys():
            # By the geometric mean, which does not depend on the columns' units.
            gain = sum(np.log((theirs[name] + 1e-300) / (ours[name] + 1e-300)) for name in ours)
            return "beats" if gain > 0 else "loses to"
        return "beats" if model.rank < other.rank else "loses to"

    parts = [f"{verb(other)} {names[name]} ({_text(other)})" for name, other in others.items()]
    notes = [f"On {where} the model ({_text(model)}) {' and '.join(parts)}."]
    if "physics" in others and verb(others["physics"]) == "loses to":
        notes.append("The network does not help to forecast this data.")
    return notes


def _diverged(fit: Fit, trained: Prediction, forecast: Prediction) -> list[str]:
    before, after = (np.abs(np.concatenate(p.states)) for p in (trained, forecast))
    before, after = (np.nan_to_num(a, posinf=np.inf).max(axis=0) for a in (before, after))
    return [
        f'The hidden state "{name}" diverges on the test data: it reaches {after[i]:.3g} in size, '
        f"against {before[i]:.3g} in training."
        for i, name in enumerate(fit.states)
        if i not in fit.task.layout.system.plan.direct and after[i] > _DIVERGED * before[i] > 0
    ]


def _interpolation(fit: Fit, data: Dataset, trained: Prediction, monitor: Monitor) -> list[str]:
    """Says if splines, in place of straight lines, would move the fit by three standard errors."""
    names = [
        name
        for name, each in data.inputs.items()
        if each[0].kind == "linear" and any(map(_bends, each))
    ]
    if not names:
        return []
    smooth = copy.copy(data)
    smooth.inputs = dict(data.inputs) | {
        name: tuple(Input(x.ts, x.values, "cubic") for x in data.inputs[name]) for name in names
    }
    other = predict(fit, smooth, monitor=monitor, scored=True)
    ys, old, new = (np.concatenate(x) for x in (data.ys, trained.columns, other.columns))
    errors, changes = (np.ma.masked_invalid(x) for x in (old - ys, new - old + 0 * ys))
    if not np.ma.filled(((changes**2).sum(axis=0) / (errors**2).mean(axis=0)).sum(), 0) > 9:
        return []
    return [
        f"It matters how {listing(names)} runs between its samples. With a spline in place of "
        f"straight lines, these estimates give {_text(score(other.columns, data, fit.loss))}, not "
        f"{_text(fit.train)}. If the signal is smooth, fit again with the kind cubic."
    ]


def _bends(signal: Input) -> bool:
    knots, values = np.asarray(signal.ts), np.asarray(signal.values)
    middles = (knots[1:] + knots[:-1]) / 2
    line, spline = (sampled(kind, knots, values, middles) for kind in ("linear", "cubic"))
    return bool(np.any(abs(spline - line) > 1e-4 * np.ptp(values)))


def _start(fit: Fit, data: Dataset, trained: Prediction) -> list[str]:
    """Says where fixed initial values hold, if only the first row has decided that."""
    layout = fit.task.layout
    given = zip(fit.states, layout.system.plan.from_data, strict=True)
    estimated = set(layout.initial_states().tolist())
    fixed = [
        name for i, (name, column) in enumerate(given) if column is None and i not in estimated
    ]
    opening = np.array([ts[0] for ts in data.ts]) == data.t0
    for each in data.doses.values():
        opening &= [t0 not in doses.ts for t0, doses in zip(data.t0, each, strict=True)]
    opening &= (data.t0 != 0) | (data.epochs is not None)
    if data.start_given or not fixed or not opening.any():
        return []
    low, high = data.t0[opening].min(), data.t0[opening].max()
    note = (
        f"No `start` is given, so the initial values of {listing(fixed)} hold at the first row, "
        f"t = {low:.10g}{f' to {high:.10g}' * bool(high > low)}."
    )
    rows = np.flatnonzero(opening)
    seen, found = (np.array([each[i][0] for i in rows]) for each in (data.ys, trained.columns))
    ys = np.ma.masked_invalid(np.concatenate(data.ys))
    errors = np.ma.masked_invalid(np.concatenate(trained.columns)) - ys
    usual = np.ma.maximum(1.5 * (errors**2).mean(axis=0) ** 0.5, 1e-3 * abs(ys).max(axis=0))
    clash = np.ma.filled(np.abs(found - seen) / usual, 0)
    k, c = np.unravel_index(np.nan_to_num(clash).argmax(), clash.shape)
    if clash[k, c] > 1:
        whose = "" if data.single else f' of "{data.ids[rows[k]]}"'
        note += (
            f" They clash with that row{whose}: it has {fit.columns[c]} = {seen[k, c]:.4g}, and "
            f"they give {found[k, c]:.4g}."
        )
    return [f"{note} If they hold earlier, set `start`, or the estimates are wrong."]
