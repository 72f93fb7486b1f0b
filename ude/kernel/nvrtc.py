"""NVIDIA's run-time compiler, from its wheel: CUDA source in, machine code out."""

import ctypes
import functools
import importlib.util
from pathlib import Path

from ude.kernel.cache import cached
from ude.kernel.cxx import CompileError
from ude.kernel.graph import Unsupported

_WHEEL_FOLDERS = {12: "cuda_nvrtc/lib", 13: "cu13/lib"}
_FLAGS = ("--std=c++17", "-default-device", "--fmad=false", "--ftz=true", "--disable-warnings")


class Nvrtc:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self.version = f"{major.value}.{minor.value}"
        library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        known = (ctypes.c_int * count.value)()
        library.nvrtcGetSupportedArchs(known)
        self.architectures = list(known)

    def build(self, source: str, architecture: int) -> Path:
        identity = f"nvrtc {self.version} sm_{architecture} {_FLAGS}"
        return cached(identity, source, ".cubin", lambda text: self.compile(text, architecture)[0])

    def compile(self, source: str, architecture: int, *flags: str) -> tuple[bytes, str]:
        """The machine code and the compiler's log."""
        library, program = self._library, ctypes.c_void_p()
        options = [x.encode() for x in (*_FLAGS, f"--gpu-architecture=sm_{architecture}", *flags)]

        def read(name: str) -> bytes:
            size = ctypes.c_size_t()
            getattr(library, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
            buffer = ctypes.create_string_buffer(size.value)
            getattr(library, f"nvrtcGet{name}")(program, buffer)
            return buffer.raw

        library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"ude.cu", 0, None, None)
        try:
            array = (ctypes.c_char_p * len(options))(*options)
            failed = library.nvrtcCompileProgram(program, len(options), array)
            log = read("ProgramLog").decode(errors="replace").rstrip("\0")
            if failed:
                raise CompileError(log)
            return read("CUBIN"), log
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))


@functools.cache
def nvrtc(major: int) -> Nvrtc:
    """The compiler of one major version of CUDA, from a wheel or else from the system."""
    spec, name = importlib.util.find_spec("nvidia"), f"libnvrtc.so.{major}"
    roots = spec.submodule_search_locations or [] if spec else []
    for folder in (Path(root) / _WHEEL_FOLDERS.get(major, f"cu{major}/lib") for root in roots):
        if (folder / name).exists():
            for builtins in folder.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            return Nvrtc(ctypes.CDLL(str(folder / name)))
    try:
        return Nvrtc(ctypes.CDLL(name))
    except OSError:
        raise Unsupported(f"NVRTC is missing; install ude with the extra [cuda{major}]") from None
