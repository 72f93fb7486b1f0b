"""`ude.fit` as a list of stages. Each takes the state of the fit, and gives the next.

    the physics alone:  search ── refine
    with networks:      simple terms, draw ── warm up ── restart ── choose the decay ── all data
                        and once more, if an observation model weighs the cells anew
    the likelihood:     observation models ── other optima ── population
    if asked for:       all hosts, or a loss of the user's own
    the result:         conclude ── score ── intervals

docs/methods.md describes them.
"""

from ude.fitting.stages import (
    all_hosts,
    networks,
    observation_models,
    optima,
    physics,
    population,
    scoring,
    uncertainty,
)
from ude.fitting.stages.finishing import minimise_own_loss
from ude.fitting.stages.state import FitState, Stage


def _has_own_loss(state: FitState) -> bool:
    return callable(state.problem.options.loss) and not all_hosts.is_shared(state)


def _own_loss(state: FitState) -> FitState:
    return state._replace(optimum=minimise_own_loss(state.best, state.problem.options))


_NETWORKS = [
    Stage(networks.draw_networks, lambda state: state.has_networks and not state.learned),
    Stage(networks.warm_up, lambda state: state.training),
    Stage(networks.restart, networks.may_be_stuck),
    Stage(networks.choose_weight_decay, lambda state: state.training),
    Stage(networks.train_on_all_data, lambda state: state.training),
]

SCHEDULE = [
    Stage(physics.search_parameters),
    Stage(physics.refine_parameters, physics.can_refine),
    *_NETWORKS,
    Stage(observation_models.reweigh, observation_models.can_reweigh),
    *_NETWORKS,
    Stage(optima.weigh_optima, optima.before_the_likelihood),
    Stage(observation_models.maximise_likelihood, observation_models.has_observation_models),
    Stage(optima.weigh_optima, lambda state: not optima.before_the_likelihood(state)),
    Stage(population.integrate_out, population.has_population),
    Stage(all_hosts.train_on_all_hosts, all_hosts.is_shared),
    Stage(_own_loss, _has_own_loss),
    Stage(scoring.conclude),
    Stage(scoring.score_estimate),
    Stage(uncertainty.add_intervals, uncertainty.has_intervals),
]
