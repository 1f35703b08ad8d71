import gc
import ipaddress
import os
import socket

import pytest
from hypothesis import settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The tests compare bits, and divide the CPU in two; a GPU would upset both.
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
# The tests' networks are tiny, so threads would only get in each other's way.
for variable in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
# What XLA compiles here runs only briefly, so tuning its machine code costs more than it saves.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import tf_crobust  # noqa: E402, F401, I001
import tensorflow as tf  # noqa: E402

from tests import support  # noqa: E402

# Tracing sets off many collections, and each would walk all that the imports made.
gc.freeze()
settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    resolve = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        assert host == "localhost" or ipaddress.ip_address(host).is_loopback, host
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def digits_npz(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "digits.npz"
    support.save_digits(path)
    return str(path)


@pytest.fixture(scope="session")
def finished_run(digits_npz, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    tf_crobust.train(support.train_config(digits_npz, epochs=4), folder)
    return folder
