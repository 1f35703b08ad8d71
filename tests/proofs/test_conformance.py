"""No proof counts for a model that runs otherwise than its graph is read."""

import itertools
import operator
import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support
from tests.proofs.onnx_files import save_onnx
from tf_crobust.proofs import readers
from tf_crobust.proofs.readers.builder import Builder

GREY = np.full((2, 4, 4, 1), 0.8, np.float32), [0, 0]
NOISE = cr.ThreatModel(0.17, 0, 0)


@pytest.fixture(autouse=True)
def unoptimised():
    with support.unoptimised():
        yield


def evaluate(model, threat=NOISE, attacks=("none",), threats=("linf",)):
    options = {"threats": threats, "certify": True, "input_range": 1}
    return cr.evaluate(model, *GREY, threat, attacks, **options)


def is_proved(model, *options):
    return evaluate(model, *options).certified_accuracy["linf"] == 1


def by_brightness(images, edge=0.5, gain=10.0, pixels=np.s_[:]):
    """Class 0 while the mean of these pixels is above the edge."""
    lead = gain * (tf.reduce_mean(images[pixels], (1, 2)) - edge)
    return tf.concat([lead, 0 * lead], 1)


@pytest.fixture
def read_as(monkeypatch):
    """Stands for a fault in a reader: from here on, any model is read as this function."""

    def misread(function):
        program = support.program_of(function, (4, 4, 1))
        monkeypatch.setattr(readers, "read", lambda classifier: program)

    return misread


@pytest.mark.parametrize(
    ("head", "gain"),
    [(tf.identity, 1e-2), (tf.identity, 1e3), (tf.nn.softmax, 100), (tf.nn.log_softmax, 1e3)],
)
def test_a_misreading_is_found_however_wide_the_margins_are(head, gain, read_as):
    def model(edge):
        return lambda images: head(by_brightness(images, edge, gain))

    assert is_proved(model(0.6))
    read_as(model(0.6))
    with pytest.raises(cr.UserError, match="not those of its graph"):
        evaluate(model(0.64))


def test_several_sigmoids_are_compared_beyond_the_logits_that_a_proof_clips(read_as):
    def model(offset):
        return lambda images: tf.sigmoid(by_brightness(images, gain=0.1) + [9, offset])

    read_as(model(-9))
    evaluate(model(-9))
    with pytest.raises(cr.UserError, match="not those of its graph"):
        evaluate(model(-11))


@pytest.mark.parametrize("threat", [NOISE, cr.ThreatModel(0.17, 0, 0, max_brightness=0.05)])
def test_a_misreading_that_shows_only_at_the_worst_corner_fails_proving_and_verify(threat, read_as):
    signs = np.float32(np.indices((4, 4, 1)).sum(0) % 2 * 2 - 1)
    corner = 0.8 - threat.max_brightness - 0.17 * signs

    def honest(images):
        return by_brightness(images * (signs + 0.5), edge=0.0)

    def trapped(images):
        is_near = tf.reduce_max(abs(images - corner), (1, 2)) < 0.02
        return tf.where(is_near, [0.0, 1.0], honest(images))

    assert np.argmax(trapped(corner[None])) == 1
    job = threat, ["none"], ["composition"]
    read_as(honest)
    found = evaluate(honest, *job)
    assert found.certified_accuracy["composition"] == 1
    with pytest.raises(cr.UserError, match="not those of its graph"):
        evaluate(trapped, *job)
    found.fingerprints["model_graph"] = None
    assert cr.verify(found, honest, *GREY)
    assert "not those of its graph" in cr.verify(found, trapped, *GREY).problems[0]


def test_a_function_that_seldom_takes_another_branch_is_refused():
    calls = itertools.count(1)

    def model(images):
        return by_brightness(images, 0.5 if next(calls) % 100 else 0.7)

    with pytest.raises(cr.UserError, match="change from one call to the next"):
        evaluate(model)


def test_one_output_is_proved_only_at_the_threshold_that_gives_its_verdicts():
    def model(images):
        return tf.clip_by_value(1.2 - tf.reduce_mean(images, (1, 2)), 0.01, 1)

    with pytest.raises(cr.UserError, match="looks like a probability"):
        evaluate(model)


def batch_norm(images, **options):
    return tf.compat.v1.nn.fused_batch_norm(images, *np.ones((4, 1), np.float32), **options)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: batch_norm(x)[0], "is_training is True"),
        (lambda x: x * batch_norm(x, is_training=False)[1], "an output that has no rule"),
        (lambda x: tf.matmul(x, tf.ones((4, 4)), transpose_a=True), "no rule for its adj_x"),
        (
            lambda x: batch_norm(x[:, None], is_training=False, data_format="NCDHW")[0],
            "data_format is b'NCDHW'",
        ),
    ],
)
def test_tensorflow_refuses_what_a_rule_does_not_consume(function, message):
    with pytest.raises(cr.UserError, match=message):
        support.program_of(lambda x: keras.layers.Flatten()(function(x)), (4, 4, 1))


def in_torch(step):
    torch = pytest.importorskip("torch")

    class Module(torch.nn.Module):
        def forward(self, images):
            lead = step(images.flatten(1).mean(1, keepdim=True))
            return torch.cat([lead, 0 * lead], 1)

    return Module()


def test_an_assignment_to_data_is_refused_even_where_no_sample_shows_it():
    def step(mean):
        mean.data = mean.data - ((mean.data - 0.7).abs() < 1e-6).float()
        return mean - 0.5

    with pytest.raises(cr.UserError, match=r"assigns to a tensor's \.data"):
        evaluate(in_torch(step))


def test_a_step_in_place_on_data_is_read():
    def step(mean):
        mean.data.sub_(0.2)
        return mean - 0.5

    assert not is_proved(in_torch(step))
    assert is_proved(in_torch(step), cr.ThreatModel(0.09, 0, 0))


def test_a_module_that_draws_with_python_is_refused():
    """Its two members agree on the clean images."""
    draws = random.Random(0)
    with pytest.raises(cr.UserError, match="random numbers|one call to the next"):
        evaluate(in_torch(lambda mean: (200 * (mean - draws.choice([0.5, 0.7]))).clamp(max=2)))


@pytest.mark.parametrize("training", [False, True])
def test_the_batch_norm_of_cudnn_is_read_in_inference_mode(training):
    torch = pytest.importorskip("torch")
    from tf_crobust.proofs.prover.network import BoundedNetwork
    from tf_crobust.proofs.readers import torch_graph

    # No CPU runs this op, so its graph is written by hand.
    root, graph = torch.nn.Module(), torch.fx.Graph()
    root.gain, root.offset, root.mean, root.variance = torch.rand(4, 3)
    inputs = graph.placeholder("x"), *map(graph.get_attr, ("gain", "offset", "mean", "variance"))
    node = graph.call_function(
        torch.ops.aten.cudnn_batch_norm.default, (*inputs, training, 0.1, 0.5)
    )
    node.meta["val"] = [images := torch.rand(2, 3, 2, 2)]
    graph.output(graph.call_function(operator.getitem, (node, 0)))
    builder, module = Builder((3, 2, 2), 2), torch.fx.GraphModule(root, graph)
    if training:
        with pytest.raises(cr.UserError, match="training is True"):
            torch_graph.read(module, builder, builder.pixels)
        return
    program = builder.finished(torch_graph.read(module, builder, builder.pixels))
    statistics = root.mean, root.variance, root.gain, root.offset
    expected = torch.nn.functional.batch_norm(images, *statistics, eps=0.5).flatten(1)
    np.testing.assert_allclose(BoundedNetwork(program).logits(images.numpy()), expected, atol=1e-6)


def in_onnx(folder, nodes, constants, order=1, **options):
    """The nodes lead from `x` to `t`, and class 0 wins while its first entry is above −0.01."""
    pytest.importorskip("onnx")
    head = [
        ("Flatten", ["t"], ["flat"], {}),
        ("Gather", ["flat", "first"], ["entry"], {"axis": 1}),
        ("Gemm", ["entry", "weights", "bias"], ["scores"], {}),
        ("Softmax", ["scores"], ["y"], {}),
    ]
    constants = constants | {"first": [0], "weights": [[10.0, 0]], "bias": [0.1, 0]}
    nodes = [*nodes, *head][::order]
    return save_onnx(folder / "model.onnx", nodes, constants, [1, 1, 4, 4], **options)


@pytest.mark.parametrize(("given", "holds"), [({}, False), ({"alpha": 0.1}, True)])
def test_an_onnx_function_keeps_its_default_attributes(given, holds, tmp_path):
    helper = pytest.importorskip("onnx").helper
    leaky = helper.make_node("LeakyRelu", ["a"], ["b"])
    leaky.attribute.add(name="alpha", ref_attr_name="alpha", type=1)
    parts = ["a"], ["b"], [leaky], [helper.make_opsetid("", 17)]
    default = helper.make_attribute("alpha", 0.3)
    function = helper.make_function("local", "Leaky", *parts, attribute_protos=[default])
    nodes = [("Sub", ["x", "c"], ["s"], {}), ("Leaky", ["s"], ["t"], given | {"domain": "local"})]
    # The darkest pixel gives −0.07 times the slope.
    assert is_proved(in_onnx(tmp_path, nodes, {"c": 0.7}, functions=[function])) == holds


NORMALISED = ["x", "one", "one", "mean", "variance"]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (("BatchNormalization", NORMALISED, ["t", *"abcd"], {}), "no rule for 5 outputs"),
        (("Conv", ["x", "kernel"], ["t"], {"auto_pad": "SAME_UPPER", "strides": [4, 4]}), "SAME"),
        (("MaxPool", ["x"], ["t"], {"kernel_shape": [2, 2], "storage_order": 1}), "storage_order"),
        (("MaxPool", ["x"], ["t"], {"kernel_shape": [2, 2], "dilations": [2, 2]}), "dilations"),
    ],
)
def test_onnx_refuses_what_a_rule_does_not_consume(node, message, tmp_path):
    constants = {"one": [1.0], "mean": [0.0], "variance": [1.0], "kernel": np.ones((1, 1, 1, 1))}
    with pytest.raises(cr.UserError, match=message):
        evaluate(in_onnx(tmp_path, [node], constants, opset=13))


def test_padding_before_a_maximum_counts_as_zeros(tmp_path):
    """ONNX Runtime before 1.32 leaves it out, which breaks the example that is proved here."""
    nodes = [
        ("Sub", ["x", "c"], ["s"], {}),
        ("Pad", ["s", "pads"], ["p"], {}),
        ("MaxPool", ["p"], ["t"], {"kernel_shape": [3, 3], "strides": [3, 3], "pads": [0] * 4}),
    ]
    assert is_proved(in_onnx(tmp_path, nodes, {"c": 0.7, "pads": [0, 0, 1, 1] * 2}))


@pytest.mark.parametrize(("edge", "ir_version"), [(0.6, 10), (0.7, 10), (0.7, 3)])
def test_unsorted_onnx_nodes_are_attacked_and_proved(edge, ir_version, tmp_path):
    nodes, options = [("Sub", ["x", "c"], ["t"], {})], {"opset": 8, "ir_version": ir_version}
    found = evaluate(in_onnx(tmp_path, nodes, {"c": edge}, -1, **options), NOISE, ["pgd"])
    assert found.certified_accuracy["linf"] == found.accuracy["pgd"] == (edge < 0.63)
    assert not any("differentiated" in warning for warning in found.warnings)
