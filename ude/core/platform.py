"""Where JAX puts work that nobody has placed."""

import jax


def default_platform() -> str:
    device = jax.config.jax_default_device  # pyright: ignore[reportAttributeAccessIssue]
    platform = getattr(device, "platform", device) or jax.default_backend()
    return "gpu" if platform == "cuda" else platform
