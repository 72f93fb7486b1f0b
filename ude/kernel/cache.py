"""The disk cache of kernels: private to its user, written atomically, checked on reading."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import platformdirs

from ude.core.errors import UdeWarning

_DIGEST = hashlib.sha256().digest_size


@functools.cache
def directory() -> Path:
    """The cache, or a folder for this process alone if the cache cannot be used safely."""
    path = Path(os.environ.get("UDE_CACHE_DIR") or platformdirs.user_cache_dir("ude")) / "kernels"
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
        if status.st_uid != os.getuid() or status.st_mode & 0o022:
            raise PermissionError("other users can write to it")
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        warnings.warn(
            f"Kernels will not be kept in {path}: {error}. Set UDE_CACHE_DIR to a folder of yours.",
            UdeWarning,
            stacklevel=1,
        )
        path = Path(tempfile.mkdtemp(prefix="ude-"))
        atexit.register(shutil.rmtree, path, ignore_errors=True)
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
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with open(handle, "wb") as file:
            file.write(body + digest(body))
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    return path
