"""How much optional work a fit does.

Effort follows a count of operations, never the clock or the engine, so a fit searches alike on any
machine. `work` is the solver steps of one run times the unknowns that its Jacobian has columns
for. On one core, a gradient takes about 1e-8 s for each unit of `work`. A Jacobian of a network's
weights, whose `price` is `work` times those unknowns again, takes about 2e-8 s for each unit.
"""

STEPS = 1000
"""Of a first-order stage on all the data."""
MOST_FOR_JACOBIAN = 600
"""The most shared unknowns for which a Jacobian, one solve for each, is affordable."""
SEARCH_TRAJECTORIES = 32
"""The multistart looks at no more. The refinement that follows sees all."""
FINALISTS = 4
"""The networks' starts that follow the path of weight decays."""


def _between(least: int, value: float, most: int) -> int:
    return int(min(max(value, least), most))


def parameter_starts(work: float, final: bool) -> int:
    """With a network to come, or a costly model, a second opinion is worth less than its time."""
    return _between(2, 2e6 / (work + 1), 128) if final else _between(2, 2e5 / (work + 1), 16)


def starts_for_each_trajectory(points: int) -> int:
    return _between(1, 20_000 / points, 8)


def network_starts(price: float, anchored: bool) -> int:
    return _between(1, 3e7 / price, 4 if anchored else 8)


def network_rounds(price: float) -> int:
    return _between(1, 4e6 / price, 4)


def affords_jacobians(work: float, unknowns: int) -> bool:
    """Whether Levenberg-Marquardt trains the networks: a Jacobian of about two seconds."""
    return work * unknowns <= 1e8 and unknowns <= MOST_FOR_JACOBIAN


def last_iterations(price: float) -> int:
    """Of Levenberg-Marquardt, on the start that was chosen."""
    return _between(25, 1e8 / price, 500)


def first_order_steps(trajectories: int, minibatches: bool) -> int:
    """More for minibatches, which see little of the data each."""
    return _between(2 * STEPS, 0.8 * trajectories, 8 * STEPS) if minibatches else STEPS


def lbfgs_iterations(work: float, most: int) -> int:
    """A gradient of all the data is dear in a large ensemble, and cheap in a small one."""
    return _between(30, 5e8 / work, most)


def lbfgs_iterations_on_all_hosts(work: float) -> int:
    return _between(30, 5e7 / (work + 1), 300)


def trajectories_to_finish(work_of_one: float) -> int:
    """A sample whose gradient takes a few hundredths of a second."""
    return int(3e6 / work_of_one) + 64


def trajectories_for_intervals(work_of_one: float, unknowns: int) -> int:
    """A sample whose Jacobian takes a few seconds. None if the covariance would pass 50 MB."""
    return int(4e8 / (work_of_one * unknowns)) if unknowns <= 2500 else 0


def starts_with_simple_terms(work: float) -> int:
    """Over all the terms that are tried."""
    return _between(0, 5e5 / (work + 1), 128)


def importance_draws(steps: float, effects: int) -> int:
    """For each trajectory of a population, whose one run takes `steps`. A power of two."""
    return 2 ** (_between(2, 1.1e6 / steps, min(32 * effects, 256)).bit_length() - 1)
