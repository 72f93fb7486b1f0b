"""Generated CPU kernels, and the handler, pass under AddressSanitizer and UBSan."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "narrower"), [("float64", False), ("float32", True)])
def test_kernels_under_the_sanitizers(precision, narrower, tmp_path):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs g++ on Linux")
    names = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    flags = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    if narrower and platform.machine() == "x86_64":
        flags += " -mno-avx512f"
    environment = os.environ | {
        "CXX": f"g++ {flags}",
        "LD_PRELOAD": " ".join(names),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little when it exits
        "JAX_PLATFORMS": "cpu",
        "UDE_CACHE_DIR": str(tmp_path),
    }
    script = Path(__file__).with_name("sanitized_solves.py")
    done = subprocess.run(
        [sys.executable, script, precision], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    assert done.stdout.endswith("done\n")
    built = [path.read_bytes() for path in tmp_path.rglob("*.so")]
    assert len(built) > 10
    assert all(b"__asan_report" in body and b"__ubsan_handle" in body for body in built)
