"""The disk cache of kernels: private to its user, written atomically, checked on reading."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import platformdirs

from ude.core.errors import UdeWarning

_DIGEST = hashlib.sha256().digest_size
_ROOM = 2**26  # bytes, for the compiler's own files


@functools.cache
def directory() -> Path:
    """The cache, or a folder for this process alone if the cache cannot be used safely."""
    path = Path(os.environ.get("UDE_CACHE_DIR") or platformdirs.user_cache_dir("ude")) / "kernels"
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
        # On Windows, a user's folders are private by their access lists.
        if sys.platform != "win32" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
            raise PermissionError("other users can write to it")
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        warnings.warn(
            f"Kernels will not be kept in {path}: {error}. Set UDE_CACHE_DIR to a folder of yours.",
            UdeWarning,
            stacklevel=1,
        )
        return spare()
    return path


def spare() -> Path:
    """A folder for this process alone, on a disk with room. The compiler works there too."""
    usual = tempfile.gettempdir()
    places = (p for p in (usual, "/dev/shm") if os.path.isdir(p))
    return _private(next((p for p in places if shutil.disk_usage(p).free > _ROOM), usual))


@functools.cache
def _private(parent: str) -> Path:
    path, owner = Path(tempfile.mkdtemp(prefix="ude-", dir=parent)), os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(path, ignore_errors=True))
    return path


def cached(compiler: str, source: str, suffix: str, build: Callable[[str], bytes]) -> Path:
    """The file that `build(source)` gives. `compiler` must name all else that affects it.

    A file ends in a digest of itself and its key, which loaders ignore. A damaged one is rebuilt.
    """
    key = hashlib.sha256(f"{compiler}\0{source}".encode()).hexdigest()[:40]
    path = directory() / f"{key}{suffix}"

    def digest(body: bytes) -> bytes:
        return hashlib.sha256(key.encode() + body).digest()

    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[-_DIGEST:] == digest(stored[:-_DIGEST]):
            return path
    body = build(source)
    try:
        return _write(path, body + digest(body))
    except OSError:  # A full disk costs the next process a compilation, and no more.
        return _write(spare() / path.name, body + digest(body))


def _write(path: Path, content: bytes) -> Path:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with open(handle, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    return path
