"""What a command may do for speed, because the process is its own, and the library may not."""

import atexit
import gc
import importlib
import os
import threading
import warnings

from ude.kernel import cache


def own_the_process() -> None:
    """To be called before JAX is imported."""
    # Imports and tracing make millions of objects that stay. Looking them over frees little.
    gc.set_threshold(100_000, 20, 20)
    atexit.register(gc.freeze)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache.directory() / "xla")
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        # A damaged entry or a full disk costs a compilation, and no more.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def import_meanwhile(module: str) -> None:
    """It loads while the main thread waits for compilers."""
    threading.Thread(target=importlib.import_module, args=(module,)).start()
