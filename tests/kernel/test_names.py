"""Nothing that a user has named or written reaches a compiler."""

import jax
import jax.ad_checkpoint
import numpy as np
import pytest

import ude
from ude.api.simulate import ensemble
from ude.kernel import engine, runtime
from ude.kernel.target import Gpu
from ude.runs.config import read_config

CONFIG = """
model:
  parameters: {{"{0} */ rate": 0.5}}
  states: {{{0}_prey: 1, "#{0};": 2}}
  networks: {{{0}_net: {{hidden: [3]}}}}
  define: {{{0}_loss: "`{0} */ rate`*sqrt({0}_prey)"}}
  equations: {{{0}_prey: -{0}_loss, "#{0};": "{0}_net(`#{0};`)"}}
simulate: {{times: [0, 1]}}
"""


def from_config(word, folder):
    (path := folder / f"{word}.yaml").write_text(CONFIG.format(word))
    return ensemble(read_config(path))[0].model, np.ones(2)


def from_python(word, folder):
    def rate(y):
        with jax.named_scope(word):
            return jax.ad_checkpoint.checkpoint_name(-y * y, word)

    rate.__name__ = rate.__qualname__ = word
    return lambda t, y, _: {word: jax.jit(rate)(y[word])}, {word: 1.0}


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("make", [from_config, from_python])
def test_the_generated_source_does_not_depend_on_names(make, platform, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "_kernels", engine._kernels.__wrapped__)

    def sources(word):
        found, (model, y0) = set(), make(word, tmp_path)
        monkeypatch.setattr(runtime, "_kernels", {})
        monkeypatch.setattr(runtime, "obstacle", lambda platform: None)
        monkeypatch.setattr(runtime, "gpu", lambda: Gpu(90, 132))
        monkeypatch.setattr(runtime, "register", lambda source, cuda: found.add(source) or 1)

        def total(y0):
            ys = ude.solve(model, y0, [0, 1], engine="fused", method="tsit5").ys
            return sum(each.sum() for each in jax.tree.leaves(ys))

        jax.clear_caches()
        jax.jit(jax.value_and_grad(total)).trace(y0).lower(lowering_platforms=(platform,))
        jax.clear_caches()
        return found

    first = sources("zebra")
    assert len(first) == 2 and not any("zebra" in source for source in first)
    assert first == sources("walrus")
