"""What a host with an accelerator needs, as far as a CPU can stand in for one."""

import re
import subprocess
import sys
import tomllib

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support, tiny_networks
from tests.processes import Verb
from tf_crobust.defenses.search import Batch
from tf_crobust.runtime import compat, hardware

GPUS = [tf.config.PhysicalDevice(f"/physical_device:GPU:{number}", "GPU") for number in range(2)]


def pretend_gpus(monkeypatch):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: GPUS * (kind == "GPU"))


@pytest.fixture
def nvidia_smi(tmp_path):
    """A folder with a driver's tool that lists one GPU."""
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA T4 (UUID: GPU-0)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    return str(tmp_path)


def test_a_verb_names_its_device_and_a_gpu_that_goes_unused(nvidia_smi, tmp_path):
    env = {"PATH": nvidia_smi, "CUDA_VISIBLE_DEVICES": "99"}
    lines = Verb("verify", f"--results_dir={tmp_path}", env=env).finish()[1].splitlines()
    assert lines[0] == "Running on the CPU"
    assert "GPU that TensorFlow cannot use" in lines[1]
    project = tomllib.loads((support.ROOT / "pyproject.toml").read_text())["project"]
    assert re.search(r'pip install "\.\[(\w+)\]"', lines[1])[1] in project["optional-dependencies"]


def test_there_is_no_warning_for_a_hidden_gpu_or_without_a_driver(nvidia_smi, monkeypatch):
    monkeypatch.setenv("PATH", nvidia_smi)
    for hidden in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert hardware.unused_gpu_warning() is None
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert hardware.unused_gpu_warning()
    monkeypatch.setenv("PATH", f"{nvidia_smi}/nothing")
    assert hardware.unused_gpu_warning() is None


@pytest.mark.parametrize(
    ("capabilities", "precision"), [([(9, 0), (8, 0)], "bfloat16"), ([(9, 0), (7, 5)], "float32")]
)
def test_bfloat16_is_chosen_only_if_every_gpu_has_it(capabilities, precision, monkeypatch):
    pretend_gpus(monkeypatch)
    details = {gpu: {"compute_capability": c} for gpu, c in zip(GPUS, capabilities, strict=True)}
    monkeypatch.setattr(tf.config.experimental, "get_device_details", details.get)
    assert hardware.resolve_precision("auto", tf.distribute.get_strategy()) == precision


def test_full_precision_gives_the_callers_setting_back_after_an_error():
    uses_tf32 = tf.config.experimental.tensor_float_32_execution_enabled
    assert uses_tf32()
    with pytest.raises(KeyboardInterrupt), hardware.full_precision():
        assert not uses_tf32()
        raise KeyboardInterrupt
    assert uses_tf32()


def test_a_search_takes_gpu_memory_only_as_it_needs_it(digits_npz, tmp_path, monkeypatch):
    growing = {}
    pretend_gpus(monkeypatch)
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", growing.__setitem__)
    with pytest.raises(cr.UserError, match="no β"):
        cr.tune(support.train_config(digits_npz, defense="natural"), cr.TuneConfig(), tmp_path)
    assert growing == dict.fromkeys(GPUS, True)


def test_a_remote_tpu_needs_its_client_and_reads_models_through_this_host(monkeypatch):
    monkeypatch.setitem(sys.modules, "googleapiclient", None)  # As if it were not installed.
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", pytest.fail)
    with pytest.raises(cr.UserError, match="tpu extra"):
        hardware.get_strategy("tpu", "my-tpu")
    assert hardware.io_options() == {}
    names = ["/job:localhost/task:0/device:CPU:0", "/job:worker/task:0/device:TPU:0"]
    devices = [tf.config.LogicalDevice(name, name[-5:-2]) for name in names]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda: devices)
    assert (
        tf.saved_model.LoadOptions(**hardware.io_options()).experimental_io_device
        == "/job:localhost"
    )


def test_an_overflow_on_one_replica_skips_the_step_on_all():
    strategy, (images, labels) = hardware.get_strategy("mirrored"), support.digits("test", 4)
    with strategy.scope():
        network = compat.with_precision(tiny_networks.smooth(support.SHAPE, 10), "float16")
        model = cr.Natural(network)
        model.compile(keras.optimizers.SGD(0.1))
        compat.optimizer_variables(model.optimizer, network.trainable_weights)
    before = network.get_weights()

    @tf.function
    def step(*sizes):
        weights = strategy.experimental_distribute_values_from_function(
            lambda context: tf.fill([4], sizes[context.replica_id_in_sync_group])
        )
        batch = Batch(tf.constant(images / 255, tf.float32), tf.constant(labels))
        strategy.run(lambda weights: model.update(batch._replace(weights=weights), 0), [weights])

    for sizes in [(1e-3, 1e9), (1e9, 1e-3)]:
        step(*map(tf.constant, sizes))
        for variable, value in zip(network.weights, before, strict=True):
            copies = strategy.run(lambda variable=variable: tf.convert_to_tensor(variable) + 0)
            for copy in strategy.experimental_local_results(copies):
                np.testing.assert_array_equal(copy, value)
    step(tf.constant(1e-3), tf.constant(1e-3))
    assert not np.array_equal(network.get_weights()[-1], before[-1])


class Median(keras.layers.Layer):
    """Uses an op that XLA lacks, and does not say so."""

    def call(self, images):
        median = tf.numpy_function(np.median, [images], tf.float32)
        return images + 0 * tf.reshape(median, [])


def with_median():
    return support.digit_network([Median()])


def test_xla_gives_way_to_a_network_that_it_cannot_compile(digits_npz, tmp_path, monkeypatch):
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: GPUS * (kind == "GPU"))
    monkeypatch.setenv("CROBUST_XLA", "1")
    examples = support.digits()
    for network, options in [
        (support.digit_network([keras.layers.RandomRotation(0.1)]), {}),
        (with_median(), {"jit_compile": False}),
    ]:
        model = cr.Natural(network)
        model.compile(**options)
        assert np.isfinite(model.train_on_batch(*examples, return_dict=True)["loss"])
    config = support.train_config(digits_npz, network=f"{__name__}:with_median", defense="natural")
    with pytest.raises(cr.UserError, match="--noxla"):
        cr.train(config, tmp_path)
    hardware.configure(xla=False)
    cr.train(config, tmp_path / "without_xla")
    assert (tmp_path / "without_xla/model.keras").exists()


def test_a_deterministic_run_trains_as_the_usual_one(digits_npz, finished_run, tmp_path):
    flags = [*support.train_flags(digits_npz, tmp_path, 4), "--deterministic", "--noxla"]
    assert Verb("train", *flags).finish()[0] == 0
    # Without XLA the warp rounds otherwise, and signed steps enlarge that.
    support.assert_same_arrays(support.weights_of(tmp_path), support.weights_of(finished_run), 1e-2)


def test_repeatable_ops_keep_a_gpus_step_from_xla(monkeypatch):
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: GPUS * (kind == "GPU"))
    assert hardware.wants_xla()
    monkeypatch.setattr(hardware.tf_config, "is_op_determinism_enabled", lambda: True)
    assert not hardware.wants_xla()


def test_no_module_compiles_whatever_the_user_says():
    sources = (support.ROOT / "tf_crobust").rglob("*.py")
    forced = [
        path.name for path in sources if "@tf.function(jit_compile" in path.read_text("utf-8")
    ]
    assert forced == []


def test_two_builds_of_a_cuda_library_are_refused(tmp_path, monkeypatch):
    hardware.refuse_mixed_cuda()
    for name in ("nvidia_cudnn_cu12", "nvidia_cudnn_cu13"):
        (tmp_path / f"{name}-9.dist-info").mkdir()
        (tmp_path / f"{name}-9.dist-info/METADATA").write_text(f"Name: {name}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(cr.UserError, match="cudnn-cu12 and nvidia-cudnn-cu13"):
        hardware.refuse_mixed_cuda()


def test_an_address_that_tensorflow_cannot_open_gets_a_sentence():
    with pytest.raises(cr.UserError, match="cannot open nothing://"):
        support.evaluate("nothing://bucket/model")


@pytest.mark.slow
@pytest.mark.skipif(not compat.KERAS_3, reason="Keras 2 cannot open the shipped models")
def test_the_selftest_finds_that_the_cpu_agrees_with_itself():
    command = [sys.executable, "-m", "pipelines.selftest"]
    done = subprocess.run(command, cwd=support.ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("agrees")) == (0, 3), done.stderr
