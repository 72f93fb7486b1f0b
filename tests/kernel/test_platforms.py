"""The compiler of the extra `zig`: it runs kernels here, and builds them for other systems."""

import os
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ude
from ude.kernel import cxx, engine, runtime, source

PROGRAM = """
import jax, jax.numpy as jnp, ude

def total(k):
    sol = ude.solve_ensemble(lambda t, y, _: -k * y, jnp.ones(5000), [0, 2])
    return sol.ys[:, -1].mean(), sol

slope, sol = jax.grad(total, has_aux=True)(0.5)
print(sol.engine, slope)
"""


def without_a_compiler(program, tmp_path):
    env = {k: v for k, v in os.environ.items() if k != "CXX"} | {"PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=env, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.promise
def test_the_extra_gives_the_fused_engine(tmp_path):
    done = without_a_compiler(PROGRAM, tmp_path)
    name, slope = done.stdout.split()
    assert name == "fused", done.stderr
    assert float(slope) == pytest.approx(-2 * np.exp(-1), rel=1e-4)


def test_without_it_the_fallback_gives_the_command(tmp_path):
    program = "import sys; sys.modules['ziglang'] = None; from ude.kernel import runtime"
    done = without_a_compiler(f"{program}; print(runtime.obstacle('cpu'))", tmp_path)
    assert done.stdout.endswith("pip install ziglang\n")


@pytest.fixture(scope="module")
def kernels():
    """The sources of a network's gradient, a stiff model with a switch, and a large field."""
    net, found = eqx.nn.MLP(2, 2, 16, 1, jnp.tanh, key=jax.random.key(0)), []

    def end(net):
        return ude.solve_ensemble(lambda t, y, _: net(y), jnp.ones((4096, 2)), [0, 1]).ys.sum()

    def valve(y0):
        rate = lambda t, y, _: jnp.where(y > 1, -jnp.sin(y), jnp.arctan(y))  # noqa: E731
        return ude.solve(rate, y0, [0, 1], method="rodas5p").ys

    def field(y0):
        return ude.solve(lambda t, y, _: jnp.roll(y, 1) - y, y0, [0, 1]).ys

    with pytest.MonkeyPatch.context() as patch, jax.default_device(jax.devices("cpu")[0]):
        patch.setattr(engine, "_kernels", engine._kernels.__wrapped__)
        patch.setattr(runtime, "register", lambda text, cuda: found.append(text) or 0)
        eqx.filter_jit(eqx.filter_grad(end)).lower(net)
        jax.jit(valve).lower(2.0)
        jax.jit(field).lower(jnp.ones(20_000))
    assert len(found) == 4
    return found


@pytest.mark.promise
@pytest.mark.parametrize(
    ("system", "flags", "magic"),
    [
        ("darwin", "-target aarch64-macos -mcpu=apple_m1", b"\xcf\xfa\xed\xfe"),
        ("win32", "-target x86_64-windows-gnu -mcpu=x86_64_v3", b"MZ"),
    ],
)
def test_the_handler_and_kernels_link_for_other_systems(kernels, system, flags, magic):
    compiler = cxx.Compiler(tuple(cxx.zig(*flags.split())), flags)
    built = compiler.build(source.handler_source(), *runtime.handler_flags(system)).read_bytes()
    assert built.startswith(magic)
    assert b"ude_configure" in built
    for text in kernels:
        built = compiler.build(text).read_bytes()
        assert built.startswith(magic)
        assert b"ude_kernel" in built
