"""Models whose state is a field. A case is a rate, the maker of its parameters, and a shape."""

import equinox as eqx
import jax
import jax.numpy as jnp


def mlp(*sizes, depth=1):
    return eqx.nn.MLP(*sizes, depth, activation=jnp.tanh, key=jax.random.key(0))


def lorenz96(p, t, u):
    closure = jax.vmap(p)(u[:, None] / 5)[:, 0]
    return (jnp.roll(u, -1) - jnp.roll(u, 2)) * jnp.roll(u, 1) - u + 8 + closure


def burgers(p, t, u):
    hidden = jnp.tanh(p[1](jnp.tanh(p[0](u[None]))))
    return -u * (jnp.roll(u, -1) - jnp.roll(u, 1)) + p[2](hidden)[0]


def convolutions():
    keys = jax.random.split(jax.random.key(0), 3)
    return [
        eqx.nn.Conv1d(a, b, 3, padding=1, padding_mode="CIRCULAR" if a > 1 else "ZEROS", key=key)
        for a, b, key in zip((1, 4, 4), (4, 4, 1), keys, strict=True)
    ]


def two_species(p, t, y):
    spread = sum(jnp.roll(y, step, axis) for step in (1, -1) for axis in (1, 2)) - 4 * y
    u, v = y
    return p["d"][:, None, None] * spread + jnp.stack([-u * v, u * v - p["k"] * v.mean()])


def plane(p, t, u):
    """A closure on a small grid, whose axes it takes in the other order."""
    closure = jax.vmap(jax.vmap(p))(u.T[..., None])[..., 0].T
    return jnp.roll(u, 1, 0) - jnp.roll(u, 1, 1) + closure - u.T.mean() * u


def heated_rod(p, t, u):
    x = jnp.arange(len(u)) / len(u)
    padded = jnp.concatenate([jnp.sin(t)[None] * p["left"], u, u[-1:]])
    rate = jnp.diff(jnp.exp(p["log_d"]) * jnp.diff(padded)) + x**2
    return rate.at[7].add(u[::3].sum() / 100)


def particles(p, t, x):
    apart = x[:, None] - x[None]
    return jnp.sum(apart * jnp.exp(-p * jnp.sum(apart**2, -1, keepdims=True)), 1) / len(x)


def dense(p, t, u):
    return p(u[::-1]) - u**3


FIELDS = {
    "lorenz96": (lorenz96, lambda: mlp(1, 1, 8, depth=2), (43,)),
    "burgers": (burgers, convolutions, (70,)),
    "two species": (
        two_species,
        lambda: {"d": jnp.array([1.0, 0.3]), "k": jnp.array(0.5)},
        (2, 13, 11),
    ),
    "plane": (plane, lambda: mlp(1, 1, 5), (9, 13)),
    "heated rod": (
        heated_rod,
        lambda: {"left": jnp.array(2.0), "log_d": jnp.linspace(0, 1, 302)},
        (301,),
    ),
    "particles": (particles, lambda: jnp.array(0.7), (90, 3)),
    "dense": (dense, lambda: mlp(260, 260, 12), (260,)),
}
