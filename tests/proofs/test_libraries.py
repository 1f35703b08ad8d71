"""One network gets the same proofs from every kind of file. These tests need the extras."""

import keras
import numpy as np
import pytest
from keras import layers

import tf_crobust as cr
from tf_crobust.models.classifier import Classifier
from tf_crobust.models.loading import load
from tf_crobust.proofs import readers
from tf_crobust.proofs.prover.prover import Prover
from tf_crobust.store import saving

torch, onnx = pytest.importorskip("torch"), pytest.importorskip("onnx")
nn, functional = torch.nn, torch.nn.functional
SHAPE = (9, 8, 3)
IMAGES = np.random.default_rng(0).random((8, *SHAPE), np.float32).round() * 0.6 + 0.2


def as_onnx(module, path, batch=None):
    axes = {} if batch else {"dynamic_axes": {"x": {0: "n"}}}
    sample = (torch.zeros(batch or 2, 3, 9, 8),)
    torch.onnx.export(module.eval(), sample, path, input_names=["x"], dynamo=False, **axes)
    return str(path)


def program_of(model):
    config = cr.ModelConfig(input_range=1)
    return readers.read(Classifier(load(model), config, IMAGES, np.zeros(8, int)))


def test_keras_saved_model_onnx_and_pytorch_get_the_same_proofs(tmp_path):
    torch.manual_seed(0)
    stack = [nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()]
    module = nn.Sequential(*stack, nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 3), nn.Softmax(1))
    stack = [layers.Conv2D(4, 3, padding="same", activation="relu"), layers.MaxPooling2D()]
    head = [layers.Flatten(), layers.Dense(8, "relu"), layers.Dense(3, "softmax")]
    network = keras.Sequential([keras.Input(SHAPE), *stack, *head])
    weights = [array.detach().numpy() for array in module.parameters()]
    weights[2] = weights[2].reshape(8, 4, 4, 4).transpose(0, 2, 3, 1).reshape(8, 64)
    network.set_weights([weights[0].transpose(2, 3, 1, 0), *(array.T for array in weights[1:])])
    saving.export_saved_model(network, saved := tmp_path / "saved", SHAPE, {"format": 1})
    job = IMAGES, np.argmax(network(IMAGES), 1), cr.ThreatModel(0.01, 10, 1), ["none"]
    options = {"certify": True, "cells": 2000, "threats": ["composition"], "input_range": 1}
    first = cr.evaluate(network, *job, **options)
    assert max(len(attempt.tree) for attempt in first.proofs.attempts["composition"]) > 5
    for model in (saved, as_onnx(module, tmp_path / "model.onnx"), module):
        found = cr.evaluate(model, *job, **options)
        np.testing.assert_equal(found.proofs.as_arrays(), first.proofs.as_arrays())
        assert cr.verify(first, model, *job[:2])


class EveryRule(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.4, 0.5, 0.6]))
        self.stem, self.norm = nn.Conv2d(3, 6, (3, 2), (1, 1), (2, 1), (2, 1), 3), nn.BatchNorm2d(6)
        self.inner, self.rows, self.head = nn.Conv2d(6, 6, 1), nn.Linear(5, 2), nn.Linear(78, 4)
        self.norm.running_mean.normal_(), self.norm.running_var.uniform_(0.5, 2)

    def forward(self, images):
        hidden = self.norm(self.stem((images - self.mean.view(1, 3, 1, 1)) / 0.25))
        hidden += self.inner(functional.leaky_relu(hidden, 0.1))
        hidden = functional.dropout(functional.relu6(hidden), training=False)
        highest = functional.max_pool2d(hidden, 2, ceil_mode=True)
        mean = functional.avg_pool2d(hidden, 3, 2, 1, count_include_pad=False)
        counted = functional.avg_pool2d(functional.pad(1 - hidden, (1, 0, 0, 1)), 3, 2, 1)
        rows = self.rows((highest - mean + 2 * counted).clamp(-0.5, 0.7))
        parts = [rows.permute(0, 2, 3, 1).flatten(1), hidden.mean((2, 3)), hidden.amax((2, 3))]
        parts.append(functional.adaptive_avg_pool2d(-hidden[:, :, 1:], 1).view(images.size(0), -1))
        return functional.log_softmax(self.head(torch.cat(parts, 1)), 1)


@pytest.mark.parametrize("kind", ["torch", "script", "onnx", "onnx of one image"])
def test_each_rule_gives_the_values_that_the_library_gives(kind, tmp_path):
    torch.manual_seed(0)
    model = module = EveryRule().eval()
    if kind == "script":
        model = torch.jit.trace(module, torch.zeros(2, 3, 9, 8))
    elif kind != "torch":
        model = as_onnx(module, tmp_path / "model.onnx", 1 if "one" in kind else None)
    scores = torch.tensor(Prover(program_of(model)).logits_at(IMAGES)).log_softmax(1)
    expected = module(torch.tensor(IMAGES).permute(0, 3, 1, 2)).detach()
    np.testing.assert_allclose(scores, expected, atol=1e-5)


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.head = function, nn.Linear(216, 3)

    def forward(self, images):
        return self.head(self.function(images).flatten(1))


@pytest.mark.parametrize(
    ("function", "message", "in_onnx"),
    [
        (torch.tanh, "(?i)tanh", True),
        (lambda images: images.half().float(), "computes in float16", True),
        (lambda images: functional.pad(images[..., 1:], (1, 0), value=1.0), "(?i)pad", True),
        (lambda images: -images if images.max() > 2 else images, "cannot be traced", False),
        (lambda images: images * (1 + (images.numpy().max() > 2)), "cannot be traced", False),
    ],
)
def test_what_has_no_rule_is_refused_by_name(function, message, in_onnx, tmp_path):
    module = Applying(function)
    for model in [module, *([as_onnx(module, tmp_path / "model.onnx")] if in_onnx else [])]:
        with pytest.raises(cr.UserError, match=message):
            program_of(model)
