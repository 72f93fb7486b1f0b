"""Load the handler, and build kernels for it in the background or when it first asks for them."""

import _signal  # pyright: ignore[reportMissingImports]
import atexit
import contextlib
import ctypes
import functools
import hashlib
import itertools
import logging
import math
import operator
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from ude.kernel import cache
from ude.kernel.cxx import CompileError, compiler
from ude.kernel.graph import Unsupported
from ude.kernel.nvrtc import Nvrtc, nvrtc
from ude.kernel.source import handler_source
from ude.kernel.target import Gpu

TARGET = "ude_fused"
_Resolver = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)

_PATIENCE = 5.0  # seconds
_STILL_COMPILING = "ude is still compiling a kernel for this model. It is kept for later runs."
_log = logging.getLogger("ude")

_kernels: dict[int, Callable[[], Any]] = {}
_compilers = ThreadPoolExecutor(4, thread_name_prefix="ude-compile")
_answering = threading.Lock()

# Made of built-ins alone. Python code would run the signal's handler, and swallow what it raises.
_handlers = map(_signal.getsignal, itertools.repeat(signal.SIGINT))
_verdicts = map(operator.is_, _handlers, itertools.repeat(signal.default_int_handler))
_ctrl_c_is_usual = ctypes.CFUNCTYPE(ctypes.c_bool)(_verdicts.__next__)


def thread_limit() -> int:
    """`$UDE_THREADS`, or the processors that this process may use, within its cgroup's quota."""
    if (named := os.environ.get("UDE_THREADS", "")).isdigit() and int(named):
        return int(named)
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    root = Path("/sys/fs/cgroup")
    own = Path(_read(Path("/proc/self/cgroup")).rpartition("0::/")[2].strip())
    quotas = [_read(root / folder / "cpu.max") for folder in (own, *own.parents)]
    quotas.append(_read(root / "cpu/cpu.cfs_quota_us") + _read(root / "cpu/cpu.cfs_period_us"))
    for match in filter(None, (re.fullmatch(r"(\d+)\s+(\d+)\s*", text) for text in quotas)):
        count = min(count, math.ceil(int(match[1]) / int(match[2])))
    return max(count, 1)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def obstacle(platform: str | None) -> str | None:
    """Why this machine cannot run fused kernels on a platform, if it cannot."""
    return _prepare("cuda" if platform == "gpu" else platform)


@functools.cache
def _prepare(platform: str | None) -> str | None:
    try:
        if platform not in ("cpu", "cuda"):
            raise Unsupported("fused kernels run on CPUs and NVIDIA GPUs only")
        if platform == "cuda":
            _gpu()
        function = getattr(handler(), f"ude_{platform}")
    except Unsupported as error:
        return str(error)
    except (CompileError, OSError) as error:
        return f"the kernel launcher could not be built; {_keep_log(error)}"
    name = "CUDA" if platform == "cuda" else "cpu"
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(function), platform=name)
    return None


def handler_flags(system: str = sys.platform) -> list[str]:
    return [f"-I{jax.ffi.include_dir()}", "-O1", *["-ldl"] * (system == "linux")]


@functools.cache
def begin_handler() -> Future[Path]:
    """It is built in the background. A command asks early, so that this overlaps its imports."""
    return _compilers.submit(lambda: compiler().build(handler_source(), *handler_flags()))


@functools.cache
def handler() -> ctypes.CDLL:
    library = ctypes.CDLL(str(begin_handler().result()))
    threads = ctypes.c_int64(thread_limit())
    library.ude_configure(_resolve, _ctrl_c_is_usual, threads)

    @atexit.register
    def stop_answering() -> None:
        library.ude_configure(None, None, threads)
        with _answering:
            pass

    return library


@functools.cache
def _gpu() -> tuple[Nvrtc, Gpu]:
    device = jax.local_devices(backend="gpu")[0]
    version = re.search(r"cuda (\d+)\d{3}", device.client.platform_version, re.IGNORECASE)
    if not version:
        raise Unsupported("fused kernels run on CPUs and NVIDIA GPUs only")
    tool = nvrtc(int(version[1]))
    architecture = int(device.compute_capability.replace(".", ""))
    if architecture not in tool.architectures:
        raise Unsupported(f"NVRTC {tool.version} cannot compile for this GPU (sm_{architecture})")
    return tool, Gpu(architecture, device.core_count)


def gpu() -> Gpu:
    return _gpu()[1]


def register(source: str, cuda: bool) -> int:
    """The name of a kernel, which starts to compile. It is a digest of the source, so a program
    that was saved by another process can never meet another model's kernel."""
    name = name_of(source)
    if name not in _kernels:
        _kernels[name] = _compilers.submit(_build, source, cuda).result
    return name


def register_lazily(name: int, write: Callable[[], str], cuda: bool, expected: bool) -> None:
    """For a kernel that is written and compiled at its first launch, if that ever comes.

    If it is `expected`, both begin in the background, while XLA compiles the program around it.
    """
    x64 = jax.config.jax_enable_x64  # pyright: ignore[reportAttributeAccessIssue]

    @functools.cache
    def build() -> Any:
        with jax.enable_x64(x64):
            return _build(write(), cuda)

    if name not in _kernels:
        _kernels[name] = _compilers.submit(build).result if expected else build


def name_of(*content: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(content).encode()).digest()[:8]) >> 1


@functools.cache
def _load(path: Path, cuda: bool) -> Any:
    return (
        ctypes.create_string_buffer(path.read_bytes())
        if cuda
        else ctypes.CDLL(str(path)).ude_kernel
    )


def _build(source: str, cuda: bool) -> Any:
    notice = threading.Timer(_PATIENCE, _log.warning, [_STILL_COMPILING])
    notice.daemon = True
    notice.start()
    try:
        path = _gpu()[0].build(source, gpu().architecture) if cuda else compiler().build(source)
    finally:
        notice.cancel()
    return _load(path, cuda)


@_Resolver
def _resolve(name: int, message: int, size: int) -> int | None:
    """Called from one of XLA's threads, which waits."""
    try:
        if name not in _kernels:
            raise Unsupported("this program was compiled by another process; trace it again here")
        with _answering:
            return ctypes.cast(_kernels[name](), ctypes.c_void_p).value
    except BaseException as error:
        cause = str(error) if isinstance(error, Unsupported) else _keep_log(error)
        text = f'A fused kernel could not be built: {cause}. Pass engine="diffrax" to go on.'
        encoded = text.encode()[: size - 1] + b"\0"
        ctypes.memmove(message, encoded, len(encoded))
        return None


def _keep_log(error: BaseException) -> str:
    if not isinstance(error, CompileError):
        return f"{type(error).__name__}: {error}"
    path = cache.directory() / "last-failure.log"
    try:
        path.write_text(str(error), "utf-8")
    except OSError as cause:
        return f"its log could not be written to {path} ({cause.strerror})"
    return f"the compiler's log is in {path}"


_MESSAGE = "A signal ended a fused solve"  # as in handler.h


class Interrupted(KeyboardInterrupt):
    """A signal ended a solve, which has no result."""


@contextlib.contextmanager
def as_interrupt() -> Iterator[None]:
    """XLA reports a solve that a signal ended as an error of its own."""
    try:
        yield
    except Exception as error:  # its type depends on how the call was dispatched
        if _MESSAGE not in str(error):
            raise
        raise Interrupted from None


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Inside, a signal that Python handles also ends fused solves, with `Interrupted`.

    A CPU kernel stops at once. A GPU kernel runs to its end. No other starts until the block is
    left. Set Python's handlers first: a later `signal.signal` takes this one's place.
    """
    if threading.current_thread() is not threading.main_thread() or obstacle("cpu"):
        yield
        return
    library = handler()
    library.ude_enter_block()
    try:
        with as_interrupt():
            yield
    finally:
        library.ude_leave_block()
