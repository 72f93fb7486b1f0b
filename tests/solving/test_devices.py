import socket
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("several_devices.py")
ENGINES = ["fused", pytest.param("diffrax", marks=pytest.mark.slow)]


def run(*commands):
    """Runs the script once for each list of arguments, all at the same time."""
    processes = [subprocess.Popen([sys.executable, SCRIPT, *command]) for command in commands]
    try:
        assert [process.wait(900) for process in processes] == [0] * len(commands)
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("engine", ENGINES)
def test_training_on_four_devices_matches_one(engine):
    run(["devices", engine])


@pytest.mark.slow("fused")
@pytest.mark.parametrize("engine", ENGINES)
def test_training_on_two_hosts_matches_one_device(engine):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    run(["hosts", engine, port, "0"], ["hosts", engine, port, "1"])


@pytest.mark.slow
@pytest.mark.parametrize("check", ["placements", "starts"])
def test_other_ways_to_several_devices_match_one(check, engine):
    run([check, engine])


@pytest.mark.slow
def test_noise_and_events_do_not_depend_on_the_devices():
    run(["kinds", "diffrax"])
