import threading

import numpy as np
import pytest
import tensorflow as tf

from tf_crobust.runtime import cores


@pytest.mark.parametrize("by_rows", [True, False])
@pytest.mark.parametrize("holder", [tf.constant, tf.Variable])
def test_any_number_of_rows_comes_back_in_order(by_rows, holder, monkeypatch):
    monkeypatch.setattr(cores, "usable", lambda: 3)
    factor = holder(2.0)
    call = cores.on_all(lambda a, b: {"sum": factor * a["x"] + b["x"]}, by_rows)
    for count in (7, 1, 2, 64):
        x = np.arange(3 * count, dtype=np.float32).reshape(count, 3)
        np.testing.assert_array_equal(call({"x": x}, {"x": x**2})["sum"], 2 * x + x**2)


def test_the_shares_run_at_the_same_time(monkeypatch):
    monkeypatch.setattr(cores, "usable", lambda: 3)
    barriers = []

    def waiting(x):
        for barrier in barriers:
            barrier.wait()
        return x

    call = cores.on_all(lambda a: {"x": tf.numpy_function(waiting, [a["x"]], tf.int64)}, True)
    call({"x": np.arange(6)})
    barriers.append(threading.Barrier(3, timeout=60))
    assert call({"x": np.arange(9)})["x"].tolist() == list(range(9))
