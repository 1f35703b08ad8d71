"""One classifier gets one verdict as Keras, as PyTorch and as ONNX."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import tf_crobust as cr
from tests import support
from tests.support import evaluate
from tf_crobust.models.loading import load

torch, onnx = pytest.importorskip("torch"), pytest.importorskip("onnx")


class Digits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        w1, b1, w2, b2 = map(torch.tensor, support.digit_weights())
        self.first, self.last = torch.nn.Conv2d(1, 24, 14), torch.nn.Linear(24, 10)
        self.first.weight.data, self.first.bias.data = w1.T.reshape(24, 1, 14, 14).clone(), b1
        self.last.weight.data, self.last.bias.data = w2.T.clone(), b2
        self.norm, self.dropout = torch.nn.BatchNorm2d(24, eps=1e-9), torch.nn.Dropout()

    def forward(self, images):
        return self.last(self.dropout(self.norm(self.first(images)).relu().view(len(images), -1)))


def onnx_file(path, before="Identity", batch="N"):
    make, (w1, b1, w2, b2) = onnx.helper, support.digit_weights()
    weights = [
        onnx.numpy_helper.from_array(a, n) for a, n in zip((w1, b1, w2, b2), "abcd", strict=True)
    ]
    nodes = [
        make.make_node(
            before.split(".")[-1], ["images"], ["seen"], domain=before.rpartition(".")[0]
        ),
        make.make_node("Flatten", ["seen"], ["flat"]),
        make.make_node("Gemm", ["flat", "a", "b"], ["sums"]),
        make.make_node("Relu", ["sums"], ["hidden"]),
        make.make_node("Gemm", ["hidden", "c", "d"], ["logits"]),
    ]
    ends = [("images", [batch, 1, 14, 14]), ("logits", [batch, 10])]
    inputs, outputs = ([make.make_tensor_value_info(name, 1, shape)] for name, shape in ends)
    graph = make.make_graph(nodes, "digits", inputs, outputs, weights)
    onnx.save(
        make.make_model(
            graph,
            ir_version=9,
            opset_imports=[make.make_opsetid("", 18), make.make_opsetid("com.microsoft", 1)],
        ),
        path,
    )
    return path


def test_a_module_gets_the_same_verdicts_and_is_left_as_it_was(tmp_path):
    module, attacks = Digits().train(), ["pgd", "rt", "standard"]
    module.last.eval()
    before = {name: value.clone() for name, value in module.state_dict().items()}
    found = evaluate(module, attacks, output_dir=tmp_path)
    expected = evaluate(attacks=attacks)
    for name in ("clean", "pgd", "rt", "robust_linf"):
        np.testing.assert_array_equal(found.verdicts[name], expected.verdicts[name])
    # In bfloat16 the audit hands back more examples, and its note counts them.
    assert evaluate(module, attacks, precision="float32").warnings == expected.warnings
    assert (module.dropout.training, module.last.training) == (True, False)
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())
    assert all(weight.grad is None and weight.requires_grad for weight in module.parameters())
    assert cr.verify(tmp_path, module, *support.digits())
    assert evaluate(Digits(), attacks, output_dir=tmp_path).seconds == found.seconds


def test_a_module_with_trainable_weights_has_nothing_to_bypass():
    sample = np.float32(support.digits()[0][:4] / 255).transpose(0, 3, 1, 2)
    copies = load(Digits().eval()).copies(sample)
    assert (copies.bypassing, list(copies.steps)) == (None, [])


def test_a_function_that_builds_the_model_is_never_imported_from_a_record(tmp_path):
    evaluate(f"{__name__}:Digits", output_dir=tmp_path)
    with pytest.raises(cr.UserError, match="name it again with --model"):
        cr.verify(tmp_path, None, *support.digits())
    assert cr.verify(tmp_path, f"{__name__}:Digits", *support.digits())


def test_colours_keep_their_places_and_a_module_may_use_view():
    class Red(torch.nn.Module):
        def forward(self, images):
            red = images.view(len(images), 3, -1)[:, 0].mean(1)
            return {"logits": torch.stack([0.5 - red, red - 0.5], 1), "features": images}

    images = np.zeros((2, 3, 5, 3), np.float32)
    images[..., 0] = np.reshape([0.9, 0.55], (2, 1, 1))
    found = cr.evaluate(Red(), images, [1, 1], cr.ThreatModel(0.1), ["pgd"], input_range=1)
    assert (found.verdicts["clean"].tolist(), found.verdicts["pgd"].tolist()) == ([1, 1], [1, 0])


@pytest.mark.parametrize("batch", ["N", 1])
def test_an_onnx_file_gets_true_gradients(batch, tmp_path):
    found = evaluate(onnx_file(tmp_path / "model.onnx", batch=batch), output_dir=tmp_path / "out")
    np.testing.assert_array_equal(found.verdicts["pgd"], evaluate().verdicts["pgd"])
    assert [finding.kind for finding in found.findings] == ["weak_attacks"]
    assert cr.verify(tmp_path / "out", None, *support.digits())


def test_a_graph_without_gradients_names_its_op_and_gets_no_figure(tmp_path):
    path = onnx_file(tmp_path / "model.onnx", "com.microsoft.QuickGelu")
    found = evaluate(path, threat=cr.ThreatModel(0.02), input_range=1)
    assert "QuickGelu" in found.warnings[0]
    assert found.accuracy["pgd"] is None
    # Where Square breaks every example, none is left that went unsearched.
    broken = evaluate(path, threat=cr.ThreatModel(0.3), input_range=1, effort=0.2)
    assert broken.accuracy["pgd"] == 0 < broken.accuracy["clean"]


@pytest.mark.parametrize("imports", ["torch, tensorflow", "tensorflow, torch"])
def test_either_library_may_be_imported_first(imports, tmp_path):
    script = f"""
import {imports}, numpy, tf_crobust as cr
for model in (torch.nn.Flatten(), {str(onnx_file(tmp_path / "model.onnx"))!r}):
    images = numpy.eye(2, 196).reshape(2, 14, 14, 1)
    cr.evaluate(model, images, [0, 1], cr.ThreatModel(0.1), ["pgd"])
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=support.ROOT).returncode == 0


@pytest.mark.parametrize("size", [(500, 375), (333, 501), (256, 256), (97, 130)])
def test_resize_and_crop_give_torchvisions_pixels(size, tmp_path):
    from torchvision import transforms

    (tmp_path / "cat").mkdir()
    picture = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    )
    picture.save(tmp_path / "cat" / "1.png")
    [ours], _ = cr.data.open_source(cr.DataConfig(tmp_path, resize=256, crop=224)).first("test", 1)
    np.testing.assert_array_equal(ours, transforms.CenterCrop(224)(transforms.Resize(256)(picture)))


def test_a_graph_for_one_image_is_attacked_in_whole_batches(tmp_path, monkeypatch):
    from tf_crobust.models.onnx import backend as onnx_backend

    model = onnx.load(onnx_file(tmp_path / "model.onnx", batch=1))
    model.graph.node[1].CopyFrom(onnx.helper.make_node("Reshape", ["seen", "row"], ["flat"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1, 196]), "row"))
    onnx.save(model, tmp_path / "model.onnx")
    sizes, run = [], onnx_backend._Session._run

    def noted(session, images):
        sizes.append(len(images))
        return run(session, images)

    monkeypatch.setattr(onnx_backend._Session, "_run", noted)
    # Random draws are verdicts, which only the graph as it was given may decide.
    found = evaluate(tmp_path / "model.onnx", random_draws=0)
    np.testing.assert_equal(found.verdicts, evaluate(random_draws=0).verdicts)
    assert sizes.count(1) < 0.2 * sum(sizes)


class Aliasing(torch.nn.Module):
    """On ordinary input `flat` is a view, so the ReLU changes it, and a bright image is class 1."""

    def __init__(self, in_place=True):
        super().__init__()
        self.act = torch.nn.ReLU(in_place)

    def forward(self, images):
        hidden = 0.6 - images
        flat = hidden.flatten(1)
        brightness = (0 * self.act(hidden) + images).mean((1, 2, 3))
        return torch.stack([0.65 - brightness - flat.mean(1), 0 * brightness - flat.mean(1) / 2], 1)


def test_verdicts_and_gradients_are_those_of_ordinary_input():
    images = np.full((2, 4, 4, 3), 0.5, np.float32)
    bright = torch.full((2, 3, 4, 4), 0.69)
    assert Aliasing()(bright).argmax(1).tolist() == [1, 1]
    assert Aliasing()(bright.to(memory_format=torch.channels_last)).argmax(1).tolist() == [0, 0]
    found = cr.evaluate(Aliasing(), images, [0, 0], cr.ThreatModel(0.19), ["pgd"], input_range=1)
    assert found.accuracy == {"clean": 1, "pgd": 0}


def test_channels_last_steers_only_where_it_is_the_same_function():
    from torchvision.models.resnet import BasicBlock

    from tf_crobust.models.torch.layout import allows_channels_last

    residual = torch.nn.Sequential(BasicBlock(3, 3), torch.nn.Flatten()).eval()
    dark = np.full((2, 3, 4, 4), 0.5, np.float32)  # Here both layouts give the same scores.
    for module, is_same in [
        (residual, True),
        (Aliasing(in_place=False), True),
        (Aliasing(), False),
        (torch.jit.trace(Aliasing(), torch.tensor(dark)), False),
    ]:
        assert allows_channels_last(module, torch.zeros(0), dark) == is_same
