"""One script, run on one device, on four, and in two processes, must make one fit."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).with_name("distributed_fit.py")


def launch(engine, devices=1, processes=1):
    """What each process has found."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, str(SCRIPT), engine, str(port), str(processes)]
    running = [
        subprocess.Popen([*command, str(rank)], env=env, stdout=subprocess.PIPE, text=True)
        for rank in range(processes)
    ]
    try:
        return [json.loads(each.communicate(timeout=1500)[0].splitlines()[-1]) for each in running]
    finally:
        for each in running:
            each.kill()


@pytest.fixture(scope="module", params=["fused", "diffrax"])
def alone(request):
    return request.param, launch(request.param)[0]


def test_four_devices_change_nothing(alone):
    engine, expected = alone
    (found,) = launch(engine, devices=4)
    assert (expected["devices"], found["devices"]) == (1, 4)
    for case in ("gradient", "same", "apart", "network"):
        np.testing.assert_allclose(found[case], expected[case], rtol=1e-9, atol=1e-13)


def test_two_processes_agree_with_one(alone):
    engine, expected = alone
    first, second = launch(engine, processes=2)
    assert first == second
    np.testing.assert_allclose(first["gradient"], expected["gradient"], rtol=1e-11, atol=1e-15)
    for case in ("same", "apart"):
        np.testing.assert_allclose(first[case][:2], expected[case][:2], rtol=1e-6)
        # The interval's width comes from the common sample.
        assert first[case][2] == pytest.approx(expected[case][2], rel=0.2)
    # They draw other minibatches, so they share only the level of the noise, which is 0.02.
    assert [first["network"][0], expected["network"][0]] == pytest.approx([0.02, 0.02], rel=0.12)
    assert "all hosts" in first["stages"]
