"""Runs the generated CUDA on the CPU, slowly, so that its logic is tested where there is no GPU."""

import contextlib
import re
from pathlib import Path

import jax
import pytest

from ude.kernel import runtime
from ude.kernel.cxx import compiler
from ude.kernel.target import Gpu
from ude.solving import choice, primitives

_IN_PLAIN_CPP = {
    r'asm\("rcp\.approx[^\n]*"\((\w+)\)\);': r"\1 = 1 / \1;",
    r'asm\("sqrt\.approx[^\n]*"\((\w+)\)\);': r"\1 = sqrt(\1);",
    r"#if !DOUBLE\nFN void mma.*?#endif": "",
    r"extern __shared__[^\n]*": "#define shared_memory static_cast<real*>(dynamic_memory)",
    r'extern "C" (__global__ void BOUNDS) ude_kernel': r"static \1 emulated_kernel",
}


def _build(source):
    for pattern, plain in _IN_PLAIN_CPP.items():
        source = re.sub(pattern, plain, source, flags=re.DOTALL)
    whole = Path(__file__).with_suffix(".h").read_text().replace("// KERNEL", source)
    return runtime._load(compiler().build(whole, "-O1"), False)


@contextlib.contextmanager
def emulated_gpu(multiprocessors=2, architecture=90):
    """Inside, solves on the CPU take the kernels of such a GPU."""
    assert runtime.obstacle("cpu") is None
    engine_for, build = primitives.engine_for, runtime._build
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "obstacle", lambda platform: None)
        patch.setattr(runtime, "gpu", lambda: Gpu(architecture, multiprocessors))
        patch.setattr(
            runtime, "_build", lambda text, cuda: _build(text) if cuda else build(text, cuda)
        )
        patch.setattr(choice, "platform_of", lambda y0: "gpu")
        patch.setattr(primitives, "engine_for", lambda plan, _, *n: engine_for(plan, "cuda", *n))
        yield
    jax.clear_caches()
