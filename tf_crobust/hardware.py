"""Choose the execution path for the devices at hand."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from tf_crobust.config import STRATEGIES
from tf_crobust.errors import UserError, check_choice, first_line


@functools.cache  # A process may join a cluster only once.
def get_strategy(name: str = "auto", tpu: str | None = None) -> tf.distribute.Strategy:
    """The strategy of that name. Call this before TensorFlow runs any op."""
    check_choice("strategy", name, STRATEGIES)
    if name == "auto":
        if len(_cluster_workers()) > 1:
            name = "multi_worker"
        elif tpu or tf.config.list_physical_devices("TPU"):
            name = "tpu"
        elif len(tf.config.list_physical_devices("GPU")) > 1:
            name = "mirrored"
        else:
            return tf.distribute.get_strategy()
    if name == "mirrored":
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        return tf.distribute.MirroredStrategy([device.name for device in devices])
    if name == "multi_worker":
        if not _cluster_workers():
            raise UserError("--strategy=multi_worker needs the cluster described in TF_CONFIG.")
        return tf.distribute.MultiWorkerMirroredStrategy()
    return _tpu_strategy(tpu)


def _cluster_workers() -> list[str]:
    try:
        cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
        return [*cluster.get("chief", ()), *cluster.get("worker", ())]
    except (ValueError, AttributeError) as error:
        raise UserError(f"TF_CONFIG is not a JSON object: {first_line(error)}.") from error


def _tpu_strategy(tpu: str | None) -> tf.distribute.Strategy:
    address = tpu or os.environ.get("TPU_NAME")
    if not address and not tf.config.list_physical_devices("TPU"):
        raise UserError("This machine has no TPU: name a remote one with --tpu.")
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(address or "local")
    tf.config.experimental_connect_to_cluster(resolver)
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return tf.distribute.TPUStrategy(resolver)


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    """Whether this process is the one that writes files."""
    return bool(strategy.extended.should_checkpoint) if is_multi_worker(strategy) else True


def is_multi_worker(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def is_tpu(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.TPUStrategy)


def span_over_workers(strategy: tf.distribute.Strategy, value: int) -> tuple[int, int]:
    """The least and the greatest `value` among the workers. Each waits here for the others."""
    if not is_multi_worker(strategy):
        return value, value
    local = strategy.experimental_distribute_values_from_function(
        lambda _: tf.constant([value], tf.int64)
    )
    values = strategy.gather(local, axis=0).numpy()
    return int(values.min()), int(values.max())


def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


def wants_xla() -> bool:
    """XLA pays on a GPU. On a CPU its convolution gradients are far slower than oneDNN's.

    A TPU needs no request: its strategy compiles all that it runs.
    """
    return bool(tf.config.list_logical_devices("GPU"))


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Stops GPUs from rounding float32 products to TF32."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def resolve_precision(precision: str, strategy: tf.distribute.Strategy) -> str:
    """Turns `auto` into bfloat16 where the hardware has it, else into float32."""
    if precision != "auto":
        return precision
    if is_tpu(strategy):
        return "bfloat16"
    if gpus := tf.config.list_physical_devices("GPU"):
        details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
        native = all(detail.get("compute_capability", (0, 0)) >= (8, 0) for detail in details)
    else:
        cpuinfo = Path("/proc/cpuinfo")
        features = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
        native = bool(features & {"avx512_bf16", "amx_bf16"})
        native &= os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"
    return "bfloat16" if native else "float32"
