"""What a comparison shows, and what it cannot, as sentences.

A lead in test error is judged by a paired t-test at 5 %, on the relative difference of squared
errors. It takes a trajectory as the unit if there are eight or more, and otherwise allows for
correlation in time.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import scipy.special

from ude.fitting.likelihoods import LIKELIHOODS
from ude.models.source import listing
from ude.report.standings import Entry, Standings, rms
from ude.report.view import View

_EXACT = 1e-4  # Of the data's spread: about the solver's own error.
_BOTH_EXACT = "Both are about as close as the solver's own error, so the order means little."
_TIE = 2.0  # In AICc.
_OUTSIDE = 0.05


def _names(entries: Iterable[Entry]) -> str:
    names = [f'"{entry.name}"' for entry in entries]
    *others, last = names if len(names) <= 4 else [*names[:2], f"{len(names) - 2} more"]
    return f"{', '.join(others)} and {last}" if others else last


def measure(standings: Standings) -> str:
    return "RMSE of logs" if standings.log else "scaled RMSE" if standings.scaled else "RMSE"


def findings(standings: Standings) -> list[str]:
    """Who wins, among each set of fits that can be compared."""
    found, total = [], len(standings.entries)
    tested = [group for group in standings.by_error("test") if len(group) > 1]
    for group in tested:
        among = f"Of {_names(group)}, which share their test data, " * (len(group) < total)
        found.append(among + " ".join(_by_forecast(standings, group)))
    for group in (group for group in standings.by_criterion("aicc") if len(group) > 1):
        among = f"Of {_names(group)}, " * (len(group) < total)
        found.append(among + " ".join(_by_criteria(group, tested)))
    if total > 1 and not standings.ranking()[1]:
        found.insert(0, "These fits have no measure in common, so none is ranked first.")
    return found


def _by_forecast(standings: Standings, group: list[Entry]) -> Iterator[str]:
    first, second = group[:2]
    ours, theirs = first.errors["test"], second.errors["test"]
    if not ours.points:
        yield f'"{first.name}" fails on every test trajectory, as do the rest.'
        return
    learners = any(entry.view.size.weights for entry in group)
    plain = ", which has no network," if learners and not first.view.size.weights else ""
    if theirs.failed > ours.failed:
        yield f'"{first.name}"{plain} fails on the fewest test trajectories.'
        return
    if ours.failed:
        yield f'"{first.name}" and "{second.name}" fail on equally many test trajectories.'
        return
    a, b = (standings.error(entry, "test") for entry in (first, second))
    yield (
        f'"{first.name}"{plain} has the least test error: {measure(standings)} {a:.4g}, against '
        f'{b:.4g} for "{second.name}".'
    )
    if theirs.scaled < _EXACT:
        yield _BOTH_EXACT
    elif not lead_is_clear(first, second, standings.scaled):
        yield f"On these {ours.points:,} points, that lead could be chance."
    if theirs.scaled >= _EXACT:
        yield from _by_column([e for e in group if e.errors["test"].failed == ours.failed])
    summary = first.view.summary
    naive, own = (
        (score or {}).get("rmse") for score in (summary["baselines"].get("naive"), summary["test"])
    )
    if naive is not None and own is not None and naive <= own:
        yield f'Even "{first.name}" does not beat a naive forecast.'


def _by_column(group: list[Entry]) -> Iterator[str]:
    """Where another fit is clearly better than the first."""
    first, wins = group[0], {}
    errors = [
        [rms(entry.errors["test"].residuals[:, c]) for c in entry.samples["test"].cells]
        for entry in group
    ]
    for c, each in zip(first.samples["test"].cells, np.transpose(errors), strict=True):
        if each.min() < 0.9 * each[0]:
            wins.setdefault(group[each.argmin()].name, []).append(first.view.columns[c])
    for name, columns in wins.items():
        yield f'For {listing(columns)} alone, "{name}" does better.'


def _by_criteria(group: list[Entry], tested: list[list[Entry]]) -> Iterator[str]:
    first, second = group[:2]
    gap = second.criteria.aicc - first.criteria.aicc
    close = ": too little to choose between them." if gap < _TIE else "."
    yield f'"{first.name}" has the lowest AICc, {gap:,.1f} below that of "{second.name}"{close}'
    if second.errors["train"].scaled < _EXACT:
        yield _BOTH_EXACT
    strict = min(group, key=lambda entry: entry.criteria.bic)
    if strict is not first:
        lax = (strict.view.size.effective or 0) > strict.errors["train"].points / 4
        why = ", but it is too lenient with so few points to a parameter" * lax
        yield f'BIC prefers "{strict.name}"{why}.'
    rivals = ([entry for entry in each if entry in group] for each in tested if first in each)
    if next(rivals, [first])[0] is not first:
        yield "The criteria see only the training data: to choose a forecast, go by the test error."


def cautions(standings: Standings) -> list[str]:
    """What limits the comparison."""
    return [*_about_data(standings), *_about_criteria(standings), *_about_each(standings)]


def _about_data(standings: Standings) -> Iterator[str]:
    entries, trained, tested = standings.entries, *map(standings.groups, ("train", "test"))
    if len(trained) > 1:
        yield (
            f"The training data differ ({'; '.join(map(_names, trained))}). Training errors and "
            "information criteria compare only among fits to the same data."
        )
    if len(tested) > 1:
        yield (
            f"The test data differ ({'; '.join(map(_names, tested))}). Test errors compare only "
            "on the same test data."
        )
    if not tested:
        fix = " Hold some out with data.test in a config, or test= in ude.fit."
        fix *= any(entry.loss != "petab" for entry in entries)
        yield f"No fit has test data, so nothing here measures a forecast.{fix}"
    elif untested := [entry for entry in entries if "test" not in entry.errors]:
        yield f"There is no test data for {_names(untested)}."
    if steady := [entry for entry in entries if entry.view.steady]:
        yield (
            f"The measurements of steady states in {_names(steady)} count in the criteria, but "
            "not in the errors or the points."
        )
    if 0 < len(steps := [entry for entry in entries if entry.view.stepwise]) < len(entries):
        yield (
            f"The scores of {_names(steps)} are those of forecasts from each row to the next. They "
            "count as other data, since they do not compare with those of a free run."
        )
    kinds: list[object] = [entry.loss for entry in entries]
    if all(len(entry.view.columns) == 1 for entry in entries):
        # It cannot matter how one column shares its noise with others.
        alike = {name: replace(each, noise="shared") for name, each in LIKELIHOODS.items()}
        kinds = [alike.get(entry.loss, entry.loss) for entry in entries]
    if len(set(kinds)) > 1:
        losses = ", ".join(f'"{entry.name}": {entry.loss}' for entry in entries)
        unit = "logs" if standings.log else "the data's units"
        yield (
            f"The losses differ ({losses}). All errors here are in {unit}, which may favour the "
            "loss nearest to that, and the criteria judge each model of the noise along with its "
            "equations."
        )


def _about_criteria(standings: Standings) -> Iterator[str]:
    scored = [entry for entry in standings.entries if not entry.criteria.lacking]
    for entry in standings.entries:
        if entry.criteria.lacking:
            yield f'"{entry.name}" has no information criteria: {entry.criteria.lacking}.'
    if 0 < sum(bool(entry.counts) for entry in scored) < len(scored):
        yield "The criteria of a Poisson fit do not compare with those of other losses."
    if whole := [entry for entry in scored if entry.view.size.effective is None]:
        yield (
            f"The effective number of parameters is not known for {_names(whole)}. The criteria "
            "count every value in full, and so may be too harsh."
        )
    if patterned := [entry for entry in scored if _is_patterned(entry)]:
        yield (
            f"Successive training residuals are correlated for {_names(patterned)}. The criteria "
            "take them as independent, and so overstate differences."
        )


def _is_patterned(entry: Entry) -> bool:
    errors = entry.errors["train"]
    rho = persistence(errors.residuals, entry.view.splits["train"].owner)
    return errors.scaled > _EXACT and rho > max(0.3, 3 / np.sqrt(errors.points))


def _about_each(standings: Standings) -> Iterator[str]:
    for entry in standings.entries:
        name, view = f'"{entry.name}"', entry.view
        if "test" in entry.errors and (failed := entry.errors["test"].failed):
            count = len(view.splits["test"].ids)
            yield f"{name} fails on {failed} of {count} test trajectories, so has no test error."
        if (share := _repeated(view)) > 0.3:
            yield f"{name} was trained on {share * 100:.0f} % of its test rows: those are no test."
        # Its own verdict against the baselines is on another footing, and stays in its report.
        notes = (note for note in view.summary["notes"] if not is_baseline(note))
        yield from (f"{name}: {note}" for note in notes)


def is_baseline(note: str) -> bool:
    """Whether a fit's note is its verdict against the physics alone and a naive forecast."""
    return note.startswith("On the ")


def _repeated(view: View) -> float:
    """The share of the test rows that are training rows too. A common start does not count."""
    if "test" not in view.splits:
        return 0.0

    def rows(name: str) -> np.ndarray:
        split = view.splits[name]
        table = np.column_stack([split.ts, np.where(split.scored, split.observed, np.inf)])
        later = split.scored.any(axis=1) & (np.diff(split.owner, prepend=-1) == 0)
        return np.ascontiguousarray(table[later]).view(f"V{8 * table.shape[1]}")

    train, test = rows("train"), rows("test")
    # Small counts recur by chance among many trajectories.
    telling = len(test) and len(np.unique(train)) > 0.9 * len(train)
    return float(np.isin(test, train).mean()) if telling else 0.0


def extrapolation(view: View) -> str:
    """Empty unless a forecast takes some term out of the region that it was fitted in."""
    far = [term for term in view.terms if term.outside > _OUTSIDE]
    if not far:
        return ""
    return (
        f"On {max(term.outside for term in far) * 100:.0f} % of the test paths, the inputs of "
        f"{', '.join(term.name for term in far)} lie outside the region that training visited."
    )


_ENSEMBLE = 8  # From this many trajectories on, each counts as one observation.


def lead_is_clear(first: Entry, second: Entry, scaled: bool) -> bool:
    """A paired t-test at 5 %, on the test data that the two share.

    Each pair of squared errors enters as their difference over their sum. That is bounded, so
    a forecast that runs away adds to the evidence against it, and not only to its variance.
    """
    split = first.view.splits["test"]
    squares = np.zeros((2, len(split.ts)))
    for total, entry in zip(squares, (first, second), strict=True):
        errors = entry.errors["test"]
        r = errors.residuals / (errors.spread if scaled else 1.0)
        cells = entry.samples["test"].cells.items(), first.samples["test"].cells.values()
        for (c, rows), places in zip(*cells, strict=True):
            total[places] += np.minimum(np.abs(np.nan_to_num(r[rows, c])), 1e150) ** 2
    owner = split.owner
    if len(split.ids) >= _ENSEMBLE:
        squares = np.array([np.bincount(owner, each) for each in squares])
        owner = np.arange(squares.shape[1])
    used = squares.sum(axis=0) > 0
    gain = (squares[1] - squares[0])[used] / squares.sum(axis=0)[used]
    if len(gain) < 3:
        return False
    rho = persistence((gain - gain.mean())[:, None], owner[used])
    if len(split.ids) < _ENSEMBLE:
        # That understates a long memory, which the leader's own residuals show.
        rho = max(rho, persistence(first.errors["test"].residuals, split.owner) ** 2)
    rho = np.clip(rho, 0, 0.99)
    count = max(len(gain) * (1 - rho) / (1 + rho), 3)
    bar = scipy.special.stdtrit(count - 1, 0.975)
    return bool(gain.mean() > bar * gain.std(ddof=1) / np.sqrt(count))


def persistence(values: np.ndarray, owner: np.ndarray) -> float:
    """The correlation between successive rows of one trajectory, over the columns of `values`."""
    together = apart = 0.0
    for column in values.T:
        seen = np.isfinite(column)
        x, paired = column[seen], np.diff(owner[seen]) == 0
        x = x / (np.abs(x).max(initial=0.0) or 1.0)
        if paired.any() and (variance := np.mean(x**2)) > 0:
            together += (x[1:] * x[:-1])[paired].sum() / variance
            apart += paired.sum()
    return float(together / apart) if apart else 0.0
