"""One small network, behind each disguise on each back end, gets the plain network's figure."""

import functools
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support
from tests.support import digit_logits

torch, onnx = pytest.importorskip("torch"), pytest.importorskip("onnx")
THREAT = cr.ThreatModel(0.05, 5, 0.3)
CONFIDENCE = 1000.0


def measure(model, attacks=("aaa",), **options):
    return support.evaluate(model, attacks, THREAT, **{"input_range": 1, **options})


@functools.cache
def plain(attack="aaa"):
    return measure(digit_logits, [attack], threats=["composition"])


def in_tensorflow(before=tf.identity, after=tf.identity):
    return lambda _: lambda images: after(digit_logits(before(images)))


def keras_in_half(_):
    return support.digit_network(after=[keras.layers.Activation("softmax", dtype="float16")])


class Network(torch.nn.Module):
    def __init__(self, before=lambda x: x, after=lambda z: z, hidden=torch.relu):
        super().__init__()
        w1, b1, w2, b2 = map(torch.tensor, support.digit_weights())
        self.first, self.last = torch.nn.Conv2d(1, 24, 14), torch.nn.Linear(24, 10)
        self.first.weight.data, self.first.bias.data = w1.T.reshape(24, 1, 14, 14).clone(), b1
        self.last.weight.data, self.last.bias.data = w2.T.clone(), b2
        self.before, self.after, self.hidden = before, after, hidden

    def forward(self, images):
        return self.after(self.last(self.hidden(self.first(self.before(images))).flatten(1)))


def in_torch(convert=lambda module: module, **parts):
    def build(_):
        with warnings.catch_warnings(action="ignore"):
            return convert(Network(**parts).eval())

    return build


def confident(logits):
    return (CONFIDENCE * logits).softmax(1)


def rounded(images):
    return (images * 255).round() / 255


def without_gradients(images):
    with torch.no_grad():
        return images * 1


def in_place(values):
    values = torch.relu(values)
    values *= 1
    return values


def scripted(module):
    return torch.jit.trace(module, torch.rand(2, 1, 14, 14))


def exported(module):
    batch = {0: torch.export.Dim("n")}
    return torch.export.export(module, (torch.rand(2, 1, 14, 14),), dynamic_shapes=(batch,))


def statically_quantised(module):
    quantization = torch.ao.quantization
    module.before, module.after = quantization.QuantStub(), quantization.DeQuantStub()
    module.qconfig = quantization.get_default_qconfig()
    module = quantization.prepare(module)
    module(torch.tensor(calibration_images()))
    return quantization.convert(module)


def flat(module):
    first = torch.nn.Linear(196, 24)
    first.weight.data, first.bias = module.first.weight.flatten(1), module.first.bias
    return torch.nn.Sequential(first, torch.nn.ReLU(), module.last)


def calibration_images():
    return np.float32(support.digits("train", 200)[0] / 255).transpose(0, 3, 1, 2)


def write_onnx(path, before=(), after=(), dtype="float32", takes=("N", 1, 14, 14), **saving):
    """`before` and `after` list (op, constant or None, attributes)."""
    make, (w1, b1, w2, b2) = onnx.helper, support.digit_weights()
    constants = {"w1": w1.T.reshape(24, 1, 14, 14), "b1": b1, "w2": w2, "b2": b2}
    body = [("Conv", ("w1", "b1"), {"kernel_shape": [14, 14]}), ("Relu", (), {})]
    body += [("Flatten", (), {}), ("Gemm", ("w2", "b2"), {})]
    nodes = []
    for place, (op, operands, attributes) in enumerate([*before, *body, *after]):
        if not isinstance(operands, tuple):
            constants[f"c{place}"], operands = np.asarray(operands), (f"c{place}",)
        nodes.append(make.make_node(op, [f"v{place}", *operands], [f"v{place + 1}"], **attributes))
    kind = make.np_dtype_to_tensor_dtype(np.dtype(dtype))
    weights = [
        onnx.numpy_helper.from_array(a.astype(dtype) if a.dtype.kind == "f" else a, name)
        for name, a in constants.items()
    ]
    ends = ("v0", takes), (f"v{len(nodes)}", None)
    graph = make.make_graph(
        nodes, "digits", *([make.make_tensor_value_info(n, kind, s)] for n, s in ends), weights
    )
    model = make.make_model(graph, ir_version=9, opset_imports=[make.make_opsetid("", 18)])
    onnx.save(model, path, **saving)
    return path


def in_onnx(**parts):
    return lambda folder: write_onnx(folder / "model.onnx", **parts)


def quantised_onnx(form, **parts):
    def build(folder):
        from onnxruntime import quantization

        class Calibration(quantization.CalibrationDataReader):
            batches = iter([{"v0": calibration_images()}])

            def get_next(self):
                return next(self.batches, None)

        paths = write_onnx(folder / "float.onnx", **parts), folder / "int8.onnx"
        if form == "dynamic":
            quantization.quantize_dynamic(*paths, weight_type=quantization.QuantType.QUInt8)
        else:
            unsigned = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
            layout = getattr(quantization.QuantFormat, form)
            quantization.quantize_static(*paths, Calibration(), layout, **unsigned)
        return paths[1]

    return build


SOFTMAX = [("Mul", CONFIDENCE, {}), ("Softmax", (), {"axis": 1})]
ROUNDING = [("Mul", 255.0, {}), ("Round", (), {}), ("Div", 255.0, {})]
THROUGH_BYTES = [("Mul", 255.0, {}), ("Add", 0.5, {}), ("Cast", (), {"to": 2})]
THROUGH_BYTES += [("Cast", (), {"to": 1}), ("Div", 255.0, {})]
DISGUISES = {
    "tf softmax": in_tensorflow(after=lambda z: tf.nn.softmax(CONFIDENCE * z)),
    "tf sigmoids": in_tensorflow(after=tf.sigmoid),
    "tf rounding": in_tensorflow(lambda x: tf.round(x * 255) / 255),
    "tf half": keras_in_half,
    "torch softmax": in_torch(after=confident),
    "torch percentages": in_torch(after=lambda z: 100 * confident(z)),
    "torch sigmoids": in_torch(after=torch.sigmoid),
    "torch rounding": in_torch(before=rounded),
    "torch bytes": in_torch(before=lambda x: (x * 255 + 0.5).to(torch.uint8).clone() / 255),
    "torch detach": in_torch(before=lambda x: x.detach().data),
    "torch no_grad": in_torch(before=without_gradients),
    "torch in place": in_torch(hidden=in_place),
    "torch double": in_torch(lambda module: module.double()),
    "torch squeeze": in_torch(after=torch.squeeze),
    "torch flat": in_torch(flat),
    "torch function": in_torch(lambda module: lambda x: module(x), after=confident),
    "torch script": in_torch(scripted, before=rounded, after=confident),
    "torch export": in_torch(exported, before=without_gradients, after=confident),
    "torch static int8": in_torch(statically_quantised),
    "torch dynamic int8": in_torch(lambda m: torch.ao.quantization.quantize_dynamic(m)),
    "onnx softmax": in_onnx(after=SOFTMAX),
    "onnx sigmoids": in_onnx(after=[("Sigmoid", (), {})]),
    "onnx rounding": in_onnx(before=ROUNDING),
    "onnx bytes": in_onnx(before=THROUGH_BYTES),
    "onnx half": in_onnx(dtype="float16", after=SOFTMAX[1:]),
    "onnx free sides": in_onnx(takes=("N", "C", "H", "W")),
    "onnx column": in_onnx(before=[("Reshape", [1, 1, 14, 14], {})], takes=(1, 196, 1)),
    "onnx one row": in_onnx(before=[("Reshape", [1, 1, 14, 14], {})]),
    "onnx four axes out": in_onnx(after=[("Reshape", [-1, 10, 1, 1], {})]),
    "onnx dynamic int8": quantised_onnx("dynamic"),
    "onnx QDQ int8": quantised_onnx("QDQ", after=SOFTMAX[1:]),
    "onnx operator int8": quantised_onnx("QOperator"),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_gradients_alone_reach_the_plain_networks_figure(disguise, tmp_path):
    found = measure(DISGUISES[disguise](tmp_path))
    assert not [stage for stage in found.stages if stage["name"].startswith(("fitted", "square"))]
    assert plain().accuracy["clean"] - plain().accuracy["aaa"] > 0.2
    # Rounding changes the function a little, which may move an example or two.
    rounds = any(word in disguise for word in ("int8", "half", "rounding", "bytes", "script"))
    assert abs(found.accuracy["clean"] - plain().accuracy["clean"]) <= 0.03 * rounds
    assert -0.08 * rounds <= found.accuracy["aaa"] - plain().accuracy["aaa"] <= 0.03 * rounds


@pytest.mark.parametrize("disguise", ["torch rounding", "onnx softmax"])
def test_standard_reaches_it_under_the_composition(disguise, tmp_path):
    found = measure(DISGUISES[disguise](tmp_path), ["standard"], threats=["composition"])
    expected = plain("standard").robust_accuracy["composition"]
    assert abs(found.robust_accuracy["composition"] - expected) <= 0.03


@pytest.mark.parametrize("backend", ["torch", "onnx"])
def test_sigmoids_that_can_be_driven_to_a_tie_are_broken(backend, tmp_path):
    """The logits are shifted by a dark pixel, which changes no margin before the head."""
    lift = np.zeros((196, 1), np.float32)
    lift[0] = 1000

    class Lifted(Network):
        def forward(self, images):
            return (super().forward(images) + images.flatten(1) @ torch.tensor(lift)).sigmoid()

    model = Lifted()
    if backend == "onnx":
        model = write_onnx(tmp_path / "model.onnx")
        graph, make = onnx.load(model), onnx.helper.make_node
        graph.graph.initializer.append(onnx.numpy_helper.from_array(lift, "lift"))
        graph.graph.node.extend(
            [
                make("Flatten", ["v0"], ["flat"]),
                make("MatMul", ["flat", "lift"], ["shift"]),
                make("Add", ["v4", "shift"], ["lifted"]),
                make("Sigmoid", ["lifted"], ["scores"]),
            ]
        )
        graph.graph.output[0].name = "scores"
        onnx.save(graph, model)
    assert measure(model).accuracy == {"clean": plain().accuracy["clean"], "aaa": 0}


def test_a_linear_file_in_float64_has_gradients(tmp_path):
    w1, b1, w2, b2 = support.digit_weights()
    path, make = tmp_path / "double.onnx", onnx.helper
    arrays = {"w": w1.astype(float), "b": b1.astype(float)}
    nodes = [make.make_node("Flatten", ["x"], ["f"]), make.make_node("Gemm", [*"fwb"], ["z"])]
    ends = [[make.make_tensor_value_info(n, 11, s)] for n, s in (("x", ("N", 196)), ("z", None))]
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = make.make_graph(nodes, "linear", *ends, weights)
    onnx.save(make.make_model(graph, ir_version=9, opset_imports=[make.make_opsetid("", 18)]), path)
    images = support.digits()[0]
    labels = (images.reshape(40, -1) / 255 @ w1 + b1).argmax(axis=1)
    found, expected = (
        cr.evaluate(model, images, labels, THREAT, ["aaa"], input_range=1)
        for model in (path, lambda x: tf.reshape(x, [-1, 196]) @ w1 + b1)
    )
    np.testing.assert_array_equal(found.verdicts["aaa"], expected.verdicts["aaa"])
    assert found.warnings == expected.warnings


def test_external_data_comes_from_beside_the_file(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    path = write_onnx(tmp_path / "model" / "model.onnx", **external)
    (tmp_path / "weights.bin").write_bytes(bytes(1 << 16))
    monkeypatch.chdir(tmp_path)
    assert measure(path).accuracy == plain().accuracy
    (tmp_path / "model" / "weights.bin").unlink()
    with pytest.raises(cr.UserError, match="weights.bin"):
        measure(path)


def test_the_output_named_logits_is_taken_and_a_place_names_one_of_a_tuple():
    def one_logit(logits):
        return {"logits": logits[:, 7] - 2, "features": logits.repeat(1, 3)}

    images, labels = support.digits()
    found = cr.evaluate(Network(after=one_logit), images, labels == 7, THREAT, ["none"])
    is_seven = digit_logits(images / 255)[:, 7] > 2
    np.testing.assert_array_equal(found.verdicts["clean"], is_seven == (labels == 7))
    pair = Network(after=lambda logits: (-logits, logits))
    assert measure(pair, output_key=1).accuracy == plain().accuracy
    with pytest.raises(cr.UserError, match="name the class scores with --output_key"):
        measure(Network(after=lambda logits: (logits[:, 0], logits)))


def test_a_module_whose_plain_attribute_changed_is_not_taken_for_the_same(tmp_path):
    class Leaking(Network):
        leak = 0.0

        def forward(self, images):
            return super().forward(images) + self.leak * images[:, 0, :1, 0] * torch.arange(10)

    module = Leaking()
    measure(module, output_dir=tmp_path)
    module.leak = 1000.0
    with pytest.raises(cr.UserError, match="gave other verdicts"):
        measure(module, output_dir=tmp_path)


def test_tf32_is_off_in_both_passes_and_every_setting_is_put_back():
    seen = []

    def note(tensor):
        kernels = torch.backends.cuda.matmul, torch.backends.cudnn.conv
        seen.append({kernel.fp32_precision for kernel in kernels})
        return tensor

    def noting(logits):
        if logits.requires_grad:
            logits.register_hook(note)
        return note(logits)

    norm = torch.nn.BatchNorm1d(10).train()
    torch.set_float32_matmul_precision("high")
    try:
        measure(lambda x: noting(norm(Network()(x))))
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert set.union(*seen) == {"ieee"}
    assert torch.backends.cudnn.allow_tf32
    assert norm.training
    assert norm.num_batches_tracked == 0
