"""Sample how busy the processor is, and how much memory is in use, while work goes on."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import psutil

from ude.kernel.runtime import thread_limit

_FIRST_INTERVAL = 0.05  # seconds; it grows, so that a long run keeps few samples


class Usage:
    """A context in which a thread takes samples. What cannot be read on a machine is left empty."""

    def __init__(self, device: Any) -> None:
        self._device, self._stop = device, threading.Event()
        self._busy = _gpu_share(device) if device.platform == "gpu" else _cpu_share()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self.began = time.perf_counter()
        self.samples: list[tuple[float, float, float]] = []

    def __enter__(self) -> "Usage":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.samples, columns=pd.Index(["seconds", "busy", "megabytes"]))

    def _watch(self) -> None:
        stopping = False
        while not stopping:
            stopping = self._stop.wait(_FIRST_INTERVAL + (time.perf_counter() - self.began) / 200)
            self.samples.append(
                (time.perf_counter() - self.began, self._busy(), self._bytes() / 1e6)
            )

    def _bytes(self) -> float:
        if stats := self._device.memory_stats():
            return stats["bytes_in_use"]
        return psutil.Process().memory_info().rss


def _cpu_share() -> Callable[[], float]:
    last, threads = np.array([time.process_time(), time.perf_counter()]), thread_limit()

    def share() -> float:
        now = np.array([time.process_time(), time.perf_counter()])
        used, passed = now - last
        last[:] = now
        return min(used / passed / threads, 1)

    return share


def _gpu_share(device: Any) -> Callable[[], float]:
    try:
        import pynvml  # pyright: ignore[reportMissingImports]
    except ImportError:
        return lambda: np.nan
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    name = (
        visible.split(",")[device.local_hardware_id] if visible else str(device.local_hardware_id)
    )
    try:
        pynvml.nvmlInit()
        if name.strip().isdigit():
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(name))
        else:
            handle = pynvml.nvmlDeviceGetHandleByUUID(name)
        pynvml.nvmlDeviceGetUtilizationRates(handle)
    except pynvml.NVMLError:
        return lambda: np.nan
    return lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
