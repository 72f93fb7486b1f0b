"""Compilers, the cache and threads. Most of these need a process of their own."""

import errno
import os
import signal
import subprocess
import sys
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ude
from ude.kernel import cache, cxx, runtime

PROGRAM = """
import hashlib, jax, jax.numpy as jnp, numpy as np, ude

def loss(w):
    model = lambda t, y, _: jnp.tanh(w * y).sum() / 9 - y * jnp.cos(5 * y)
    sol = ude.solve_ensemble(model, jnp.linspace(0, 1, 999), [0, 1, 2], method="tsit5")
    return jnp.sum(sol.ys**2), sol

gradient, sol = jax.grad(loss, has_aux=True)(jnp.linspace(-1, 2, 9))
assert np.isfinite(gradient).all()
print(sol.engine, hashlib.sha256(np.append(gradient, sol.ys).tobytes()).hexdigest())
"""


def start(program, **variables):
    env = os.environ | {"JAX_PLATFORMS": "cpu"} | {k: str(v) for k, v in variables.items()}
    return subprocess.Popen(
        [sys.executable, "-c", program], env=env, text=True, stdout=-1, stderr=subprocess.PIPE
    )


def finish(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out, err


def test_threads_a_shared_cache_and_damaged_files_change_no_bit(tmp_path):
    racing = [start(PROGRAM, UDE_CACHE_DIR=tmp_path, UDE_THREADS=n) for n in (1, 5)]
    first, second = (finish(process)[0] for process in racing)
    assert first == second
    assert first.startswith("fused")
    assert (tmp_path / "kernels").stat().st_mode & 0o077 == 0
    files = sorted((tmp_path / "kernels").iterdir())
    assert len(files) == 3
    files[0].write_bytes(b"")
    files[1].write_bytes(files[1].read_bytes()[:5000])
    files[2].write_bytes(files[0].read_bytes() + files[2].read_bytes().replace(b"\x48", b"\x49"))
    assert finish(start(PROGRAM, UDE_CACHE_DIR=tmp_path, UDE_THREADS=2))[0] == first


@pytest.mark.promise
def test_without_a_compiler_the_diffrax_engine_runs():
    program = "import ude; s = ude.solve(lambda t, y, _: -y, 1.0, [0, 1]); print(s.engine, s.ys[1])"
    out, err = finish(start(program, CXX="no-such-compiler"))
    assert out.startswith("diffrax 0.3678")
    assert "CXX is no-such-compiler, which is no working C++ compiler" in err


def test_a_cache_that_others_can_write_to_is_not_used(tmp_path, monkeypatch):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels").chmod(0o777)
    monkeypatch.setenv("UDE_CACHE_DIR", str(tmp_path))
    with pytest.warns(ude.UdeWarning, match="other users can write"):
        assert tmp_path not in cache.directory.__wrapped__().parents


def test_a_full_cache_disk_does_not_stop_a_solve(monkeypatch):
    write = cache._write

    def full(path, content):
        if path.parent == cache.directory():
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    monkeypatch.setattr(cache, "_write", full)
    sol = ude.solve(lambda t, y, _: -(y**7) * y**6, 1.0, [0, 1], engine="fused", method="dopri8")
    assert sol.ys[-1] == pytest.approx(13 ** (-1 / 12), rel=1e-4)
    assert list(cache.spare().glob("*.so"))


SAVED = """
import pickle, sys, jax, ude
from jax.experimental import serialize_executable as saving

def end(power):
    model = lambda t, y, _: -y**power
    return jax.jit(lambda y0: ude.solve(model, y0, [0, 1], method="tsit5").ys[-1])

if STEP == "save":
    pickle.dump(saving.serialize(end(1).lower(1.0).compile()), open(FILE, "wb"))
else:
    end(2)(1.0)
    loaded = saving.deserialize_and_load(*pickle.load(open(FILE, "rb")))
    try:
        print(loaded(1.0))
    except Exception as error:
        print(error)
    end(1)(1.0)
    print(loaded(1.0))
"""


@pytest.mark.promise
def test_a_saved_program_never_runs_another_model_s_kernel(tmp_path):
    for step in ("save", "load"):
        out, _ = finish(start(f"STEP, FILE = {step!r}, {str(tmp_path / 'saved')!r}{SAVED}"))
    assert "compiled by another process" in out
    assert float(out.split()[-1]) == pytest.approx(np.exp(-1), rel=1e-4)


ENDLESS = """
import jax.numpy as jnp, ude

def swing(end):
    spring, y0s = lambda t, y, _: jnp.stack([y[1], -y[0]]), jnp.ones((40_000, 2))
    return float(ude.solve_ensemble(spring, y0s, [0, end], max_steps=10**9).ys[0, -1, 0])

swing(1.0)
try:
    print("ready", flush=True)
    swing(1e6)
except KeyboardInterrupt:
    print("interrupted", swing(1.0))
"""


@pytest.mark.promise
def test_the_first_ctrl_c_ends_a_long_ensemble():
    process = start(f"import signal; signal.signal(2, signal.default_int_handler){ENDLESS}")
    try:
        assert process.stdout.readline() == "ready\n"
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[0].startswith("interrupted 1.38")
    finally:
        process.kill()


def test_new_numbers_never_run_the_compiler(monkeypatch):
    def solve(rate, n, ts, rtol, seed):
        net = eqx.nn.MLP(1, 1, 8, 1, key=jax.random.key(seed))

        def model(t, y, p):
            return jax.lax.cond(t < 9, lambda: -rate * y * p, lambda: 0.123 * rate * net(y))

        return ude.solve_ensemble(model, np.ones((n, 1)), ts, np.ones(n), rtol=rtol, engine="fused")

    solve(1.0, 2, [0, 1], 1e-3, 0).ys.block_until_ready()
    monkeypatch.setattr(cxx, "_call", None)
    sol = solve(0.0, 300, [5, 3, 2], 1e-5, 1), solve(0.25, 7, [0, 4], 1e-5, 2)
    np.testing.assert_allclose([s.ys[-1, -1, 0] for s in sol], [1, np.exp(-1)], rtol=1e-4)


@pytest.mark.parametrize("method", ["tsit5", pytest.param("rodas5p", marks=pytest.mark.slow)])
def test_a_large_ensemble_gives_what_its_halves_give(method, assert_close):
    """On the CPU, the whole is stepped two registers at a time."""
    net = eqx.nn.MLP(2, 2, 9, 2, activation=jnp.tanh, key=jax.random.key(0))
    y0s, ps = np.random.default_rng(0).uniform(0.5, 2, (2, 4102, 2)).astype(np.float32)

    def loss(moving, y0s):
        def model(t, y, p):
            return moving[0](y) - (1 + y * y) ** (p / 2) + jnp.arctan(y)

        doses = ude.Doses([0.7], np.ones((1, 2)))
        ys = ude.solve_ensemble(model, y0s, [0, 1, 2], moving[1], doses=doses, method=method).ys
        return jnp.sum(ys**2), ys

    run = eqx.filter_jit(eqx.filter_grad(loss, has_aux=True))
    (weights, own), ys = run((net, ps), y0s)
    ((a, own_a), ys_a), ((b, own_b), ys_b) = (run((net, ps[i::2]), y0s[i::2]) for i in (0, 1))
    assert_close([ys[::2], ys[1::2], own[::2], own[1::2]], [ys_a, ys_b, own_a, own_b], 0)
    assert_close(weights, jax.tree.map(jnp.add, a, b), 1e-5)


def special(t, y, _):
    return -y * jax.scipy.special.gammaln(3 + 0 * y) / np.log(2)


def test_an_operation_outside_the_table_is_reported_with_its_line():
    line = special.__code__.co_firstlineno + 1
    place = rf'"lgamma" has no fused form, in jax.*gammaln.* \(.*runtime.py, line {line}\)'
    with pytest.raises(ude.InputError, match=place):
        ude.solve(special, np.ones(2), [0, 1], engine="fused")
    with pytest.warns(ude.UdeWarning, match=place):
        sol = ude.solve(special, np.ones(2), [0, 1])
    assert sol.engine == "diffrax"
    assert "lgamma" in sol.reason
    np.testing.assert_allclose(sol.ys[-1], np.exp(-1), rtol=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "uint8"])
def test_numbers_that_round_or_wrap_otherwise_are_not_fused(dtype):
    def narrow(t, y, args):
        return ((100 * y).astype(dtype) * 7).astype(y.dtype)

    with pytest.raises(ude.InputError, match=f"computes with {dtype} values"):
        ude.solve(narrow, np.ones(2), [0, 1], engine="fused")


@pytest.mark.slow
def test_a_table_lookup_runs_and_differentiates():
    def area(heights):
        return ude.solve(lambda t, y, _: jnp.interp(t, jnp.arange(3.0), heights), 0.0, [0, 2], dt=1)

    slopes = jax.jacfwd(lambda heights: area(heights).ys[-1])(jnp.ones(3))
    np.testing.assert_allclose(slopes, [0.5, 1, 0.5], rtol=1e-5)


def test_a_very_wide_network_goes_to_the_diffrax_engine(lorenz_ude):
    model, y0s, ps = lorenz_ude(4, 1200, 2)
    sol = jax.eval_shape(lambda: ude.solve_ensemble(model, y0s, [0, 1], ps))
    assert (sol.engine, "weights" in sol.reason) == ("diffrax", True)


def test_a_long_compilation_says_so(monkeypatch, caplog):
    monkeypatch.setattr(runtime, "_PATIENCE", 0.0)
    source = f'// {time.time_ns()}\nextern "C" __attribute__((visibility("default"))) '
    runtime._build(source + "int ude_kernel() { return 0; }", False)
    assert "still compiling" in caplog.text
