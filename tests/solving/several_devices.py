"""Checks that need their own process, because JAX fixes its devices when it starts.

usage: several_devices.py CHECK ENGINE [PORT PROCESS]
"""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import ude

CHECK, ENGINE, *HOST = sys.argv[1:]
TS = np.array([0, 0.5, 1])
rng = np.random.default_rng(0)
TRUE, GUESS = rng.normal(size=(2, 4, 4)) / 2
Y0S = rng.normal(size=(40, 4))
TARGETS = 0.4 * Y0S + 0.6 * np.logaddexp(Y0S @ TRUE, 0)


def solve(weights, y0s, **options):
    def model(t, y, _):
        return jax.nn.softplus(weights @ y) - y

    options = {"method": "tsit5", "engine": ENGINE} | options
    return ude.solve_ensemble(model, y0s, TS, **options)


def loss(weights, y0s, targets):
    return jnp.sum((solve(weights, y0s).ys[:, -1] - targets) ** 2) / len(Y0S)


def train(y0s, targets, place=lambda x: x):
    """A plain optax loop. Returns its losses, last gradient, last weights and compiled step."""
    optimizer = optax.adam(0.05)

    def step(weights, state, y0s, targets):
        value, gradient = jax.value_and_grad(loss)(weights, y0s, targets)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(weights, updates), state, value, gradient

    weights, state = jax.tree.map(place, (GUESS, optimizer.init(GUESS)))
    compiled, losses = jax.jit(step).lower(weights, state, y0s, targets).compile(), []
    for _ in range(40):
        weights, state, value, gradient = compiled(weights, state, y0s, targets)
        losses.append(float(value))
    assert losses[-1] < losses[0] / 2
    return (np.array(losses), gradient, weights), compiled


def on_one_device(function, *args):
    with jax.default_device(jax.local_devices()[-1]):
        return function(*args)


def assert_same(actual, expected):
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-11, atol=1e-13)


def collectives(compiled):
    """The names of the program's collectives. None may be outside its entry, so in a loop."""
    inner, entry = compiled.as_text().split("\nENTRY ")
    pattern = r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-\w+)[-\w]*\("
    assert not re.findall(pattern, inner)
    return set(re.findall(pattern, entry))


def devices():
    data = Y0S[:37], TARGETS[:37]  # no multiple of four
    (expected, alone), (actual, split) = on_one_device(train, *data), train(*data)
    assert_same(actual, expected)
    assert not collectives(alone)
    assert "all-reduce" in collectives(split)
    assert len(actual[1].sharding.device_set) == 4
    assert "f64[1,10,3,4]" in split.as_text() or ENGINE == "diffrax"  # one device's share
    assert (
        len(jax.jit(loss).lower(GUESS, Y0S[:5], TARGETS[:5]).compile().output_shardings.device_set)
        == 1
    )


def placements():
    both = jax.value_and_grad(loss)
    expected = on_one_device(jax.jit(both), GUESS, Y0S, TARGETS)
    auto, explicit = Mesh(np.array(jax.devices()), ("n",)), jax.make_mesh((4,), ("n",))
    with jax.set_mesh(explicit):
        data = jax.device_put((Y0S, TARGETS), P("n"))
        compiled = jax.jit(both).lower(GUESS, *data).compile()
        assert_same(compiled(GUESS, *data), expected)
        assert collectives(compiled) == {"all-reduce"}
    own = jax.shard_map(
        lambda *args: jax.lax.psum(loss(*args), "n"),
        mesh=auto,
        in_specs=(P(), P("n"), P("n")),
        out_specs=P(),
    )
    assert_same(jax.jit(jax.value_and_grad(own))(GUESS, Y0S, TARGETS), expected)


def starts():
    def results(weights):
        return jax.vmap(jax.jacfwd(loss), (0, None, None))(weights, Y0S[:3], TARGETS[:3])

    weights = rng.normal(size=(11, 4, 4)) / 2  # 33 trajectories are enough for four devices
    actual = jax.jit(results)(weights)
    assert len(actual.sharding.device_set) == 4
    assert_same(actual, on_one_device(jax.jit(results), weights))
    committed = jax.device_put(Y0S, jax.devices()[2])
    assert solve(GUESS, committed).ys.devices() == {jax.devices()[2]}


def kinds():
    def run():
        noise = {"noise": lambda *_: 0.3, "key": jax.random.key(0), "dt": 0.1, "method": None}
        event = ude.Event(
            lambda t, y, _: y[0] - 0.5, lambda t, y, _: y.at[0].add(-1), direction="up"
        )
        sol = solve(GUESS, Y0S[:37], events=event)
        return solve(GUESS, Y0S[:37], **noise).ys, sol.ys, sol.events.ts

    actual = run()
    assert all(len(x.sharding.device_set) == 4 for x in actual)
    assert_same(actual, on_one_device(run))


def hosts():
    mesh = Mesh(np.array(jax.devices()), ("n",))
    assert mesh.size == 4
    mine = np.array_split(np.arange(len(Y0S)), 2)[jax.process_index()]
    data = [
        jax.make_array_from_process_local_data(NamedSharding(mesh, P("n")), x[mine])
        for x in (Y0S, TARGETS)
    ]
    actual, split = train(*data, lambda x: jax.device_put(np.asarray(x), NamedSharding(mesh, P())))
    assert collectives(split) == {"all-reduce"}  # so no host is sent another's data
    assert_same(actual, on_one_device(train, Y0S, TARGETS)[0])


jax.config.update("jax_enable_x64", True)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2 if HOST else 4)
if HOST:
    address = f"127.0.0.1:{HOST[0]}"
    jax.distributed.initialize(
        address,
        2,
        int(HOST[1]),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=900,  # a busy machine must not look like a crash
    )
globals()[CHECK]()
