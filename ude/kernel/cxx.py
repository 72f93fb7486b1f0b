"""The system's C++ compiler: source in, shared library out."""

import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from ude.kernel.cache import cached, spare
from ude.kernel.graph import Unsupported

# Nothing here lets the compiler reorder arithmetic or assume that NaN does not occur.
_FLAGS = (
    "-std=c++17 -O2 -shared -fPIC -fvisibility=hidden -fno-exceptions -fno-rtti -fno-math-errno "
    "-fno-trapping-math -ffp-contract=off -fno-strict-aliasing -w"
)


class CompileError(Exception):
    """A compiler failed. The message is its log, which users are not shown."""


class Compiler(NamedTuple):
    command: tuple[str, ...]
    identity: str
    """Changes with the compiler's version, its flags and the processor."""

    def build(self, source: str, *flags: str) -> Path:
        def run(source: str) -> bytes:
            with tempfile.TemporaryDirectory(dir=spare()) as folder:
                output = Path(folder) / "kernel.so"
                _call([*self.command, "-x", "c++", "-", "-o", str(output), *flags], source, folder)
                return output.read_bytes()

        return cached(" ".join([self.identity, *flags]), source, ".so", run)


def _call(command: list[str], source: str = "", folder: str | None = None) -> str:
    env = os.environ | {"TMPDIR": folder} if folder else None
    try:
        done = subprocess.run(
            command, input=source, capture_output=True, text=True, errors="replace", env=env
        )
    except OSError as error:
        raise CompileError(str(error)) from None
    if done.returncode:
        raise CompileError(done.stderr)
    return done.stdout


@functools.cache
def compiler() -> Compiler:
    """`$CXX`, or the first of the usual compilers that works."""
    if sys.platform == "win32":
        raise Unsupported("fused kernels are not built on Windows (they are under WSL)")
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["g++"], ["clang++"], ["c++"]]:
        if not shutil.which(command[0]):
            continue
        for processor in (["-march=native"], ["-mcpu=native"], []):
            # Flags in $CXX come last, so that they win.
            full = [command[0], *_FLAGS.split(), *processor, *command[1:]]
            if len(command) > 1 and not command[1].startswith("-"):  # a wrapper, such as ccache
                full = [*command, *_FLAGS.split(), *processor]
            try:
                macros = sorted(_call([*full, "-x", "c++", "-dM", "-E", "-"]).splitlines())
            except CompileError:
                continue
            return Compiler(tuple(full), hashlib.sha256(repr((full, macros)).encode()).hexdigest())
    where = f" (CXX is {shlex.join(named)})" if named else ""
    raise Unsupported(f"no working C++ compiler was found{where}; install g++ or clang++")
