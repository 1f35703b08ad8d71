"""The one clock for our programs and for PyTorch's."""

import statistics
import time
from collections.abc import Callable
from typing import Any


def milliseconds(call: Callable[[], Any], seconds: float) -> float:
    """The median, after two calls that warm up. `call` must wait for the device."""
    times: list[float] = []
    while len(times) < 3 or sum(times[2:]) < seconds:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return round(1000 * statistics.median(times[2:]), 2)
