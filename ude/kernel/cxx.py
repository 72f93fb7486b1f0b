"""A C++ compiler, the system's or that of the ziglang wheel: source in, shared library out."""

import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ude.kernel.cache import cached, directory, spare
from ude.kernel.graph import Unsupported

# Nothing here lets the compiler reorder arithmetic or assume that NaN does not occur.
_FLAGS = (
    "-std=c++17 -O2 -shared -fPIC -fvisibility=hidden -fno-exceptions -fno-rtti -fno-math-errno "
    "-fno-trapping-math -ffp-contract=off -fno-strict-aliasing -fno-threadsafe-statics -pthread -w"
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
                (file := output.with_suffix(".cpp")).write_text(source, "utf-8")
                _call([*self.command, str(file), "-o", str(output), *flags], folder)
                return output.read_bytes()

        return cached(" ".join([self.identity, *flags]), source, ".so", run)


def _call(command: list[str], folder: str) -> str:
    """The compiler works in `folder`. Zig keeps the system's libraries, which it builds once."""
    places = {"TMPDIR": folder, "ZIG_LOCAL_CACHE_DIR": folder}
    env = os.environ | places | {"ZIG_GLOBAL_CACHE_DIR": str(directory() / "zig")}
    try:
        done = subprocess.run(
            command, input="", capture_output=True, text=True, errors="replace", env=env
        )
    except OSError as error:
        raise CompileError(str(error)) from None
    if done.returncode:
        raise CompileError(done.stderr)
    return done.stdout


def zig(*flags: str) -> list[str] | None:
    """The command of the ziglang wheel, if that is installed."""
    spec = importlib.util.find_spec("ziglang")
    program = spec and spec.origin and shutil.which("zig", path=Path(spec.origin).parent)
    return [program, "cc", *_FLAGS.split(), "-s", *flags] if program else None


def _commands(named: list[str]) -> Iterator[list[str]]:
    # MinGW's g++ misaligns the SIMD registers that it spills.
    usual = [] if sys.platform == "win32" else [["g++"], ["clang++"], ["c++"]]
    for command in (each for each in ([named] if named else usual) if shutil.which(each[0])):
        # Flags in $CXX come last, so that they win. A wrapper, such as ccache, has several words.
        words = len(command) if command[1:] and not command[1].startswith("-") else 1
        for processor in (["-march=native"], ["-mcpu=native"], []):
            yield [*command[:words], *_FLAGS.split(), *processor, *command[words:]]
    if not named and (command := zig("-mcpu=native")):
        yield command


@functools.cache
def compiler() -> Compiler:
    """`$CXX`, or the first of the usual compilers that works, or Zig's."""
    named = shlex.split(os.environ.get("CXX", ""), posix=os.name == "posix")
    for command in _commands(named):
        try:
            with tempfile.TemporaryDirectory(dir=spare()) as folder:
                macros = _call([*command, "-x", "c++", "-dM", "-E", "-"], folder).splitlines()
        except CompileError:
            continue
        identity = hashlib.sha256(repr((command, sorted(macros))).encode()).hexdigest()
        return Compiler(tuple(command), identity)
    if named:
        raise Unsupported(f"CXX is {shlex.join(named)}, which is no working C++ compiler")
    raise Unsupported("no C++ compiler was found; get one with: pip install ziglang")
