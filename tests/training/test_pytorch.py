"""PyTorch in, PyTorch out."""

import copy

import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support
from tf_crobust.training.plan import make_plan
from tf_crobust.training.run import run_plan
from tf_crobust.workflows.before_and_after import before_and_after

torch, timm, safetensors = map(pytest.importorskip, ("torch", "timm", "safetensors.torch"))
trainable = pytest.importorskip("tf_crobust.models.torch.trainable")
nn = torch.nn


def test_gradients_and_statistics_are_those_of_pytorch():
    torch.manual_seed(0)
    body = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 1)]
    module = nn.Sequential(*body, nn.Sigmoid()).eval()
    twin, before = copy.deepcopy(module[:-1]).train(), copy.deepcopy(module.state_dict())
    network, images = trainable.as_network(module, (3, 4, 4), "it"), torch.rand(5, 3, 4, 4)

    @tf.function(autograph=False)
    def gradients(inputs, training):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = tf.reduce_sum(tf.sin(network(inputs, training=training)))
        return tape.gradient(loss, network.trainable_weights if training else inputs)

    twin(images).sin().sum().backward()
    for ours, theirs in zip(gradients(tf.constant(images), True), twin.parameters(), strict=True):
        np.testing.assert_allclose(np.ravel(ours), theirs.grad.ravel(), atol=1e-5)
    np.testing.assert_allclose(
        trainable.state_dict_of(network)["1.running_var"], twin[1].running_var, rtol=1e-5
    )
    found = gradients(tf.constant(images), False)
    twin.eval()(images.requires_grad_()).sin().sum().backward()
    np.testing.assert_allclose(found, images.grad, atol=1e-5)
    assert not module.training
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def build():
    module = nn.Sequential(
        nn.Flatten(), nn.Linear(196, 24), nn.ReLU(), nn.Dropout(0.05), nn.Linear(24, 10)
    )
    weights = (torch.tensor(array.T) for array in support.digit_weights())
    module.load_state_dict(dict(zip(module.state_dict(), weights, strict=True)))
    return module.requires_grad_(False)


def test_a_module_is_hardened_and_resumes_to_the_same_state_dict(digits_npz, tmp_path):
    threat, options = (
        cr.ThreatModel(0.08, 0, 0),
        {"validation_examples": 100, "max_clean_drop": 0.1},
    )
    config = cr.TrainConfig(
        cr.DataConfig(digits_npz), threat, init_from=f"{__name__}:build", epochs=8, **options
    )
    cr.train(config, tmp_path / "run")
    plan = make_plan(config)
    run_plan(plan, plan.build_model(), tmp_path / "paused", stop_epoch=3)
    cr.train(config, tmp_path / "paused")
    state, resumed = (
        safetensors.load_file(tmp_path / run / "drop_in.safetensors") for run in ("run", "paused")
    )
    torch.testing.assert_close(state, resumed, rtol=0, atol=0)
    (module := build()).load_state_dict(state)
    before_and_after(config, tmp_path / "run", 40)
    before, after = (
        cr.Results.load(tmp_path / "run/comparison" / name) for name in ("before", "after")
    )
    assert after.robust_accuracy["linf"] > before.robust_accuracy["linf"]
    assert cr.verify(after, module)
    with pytest.raises(cr.UserError, match="load_state_dict"):
        support.evaluate(str(tmp_path / "run"))


def test_a_hub_model_is_trained_at_its_own_size_and_opens_again(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path / "hub")
    torch.manual_seed(0)
    module = timm.create_model("test_resnet", num_classes=2).eval()
    module.pretrained_cfg |= {
        "input_size": (3, 32, 32),
        "crop_pct": 1.0,
        "interpolation": "bilinear",
    }
    timm.models._hub.save_for_hf(
        module, tmp_path / "hub", {"label_names": ["dark", "light"]}, safe_serialization=True
    )
    pictures = pytest.importorskip("PIL.Image")
    for number in range(40):
        (folder := tmp_path / "photos" / ["dark", "light"][number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        pictures.new("RGB", (50, 40), (number + 150 * (number % 2),) * 3).save(
            folder / f"{number}.png"
        )
    options = {"init_from": "hf://team/model", "epochs": 2, "max_clean_drop": 1, "batch_size": 18}
    config = cr.TrainConfig(
        cr.DataConfig(tmp_path / "photos"), cr.ThreatModel(0.01, 0, 0), **options
    )
    network = cr.train(config, tmp_path / "run")
    module.load_state_dict(safetensors.load_file(tmp_path / "run/drop_in.safetensors"))
    images = np.random.default_rng(0).random((2, 32, 32, 3), np.float32)
    known = module.pretrained_cfg
    inputs = torch.tensor((images - known["mean"]) / known["std"]).float().permute(0, 3, 1, 2)
    np.testing.assert_allclose(network(images), module(inputs).detach(), atol=1e-4)
    job = {"dataset": tmp_path / "photos"}, {"epsilon": 0.01}, cr.AttackConfig(["none"])
    assert cr.evaluate_dataset(str(tmp_path / "run"), *job).num_examples == 4
