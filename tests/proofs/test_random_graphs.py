"""Small graphs, drawn at random for each library, are read as they run or else refused."""

import numpy as np
import pytest
import tensorflow as tf

from tests import support
from tests.proofs.onnx_files import save_onnx
from tf_crobust.models.loading import load
from tf_crobust.proofs.program import UnsupportedError
from tf_crobust.proofs.prover.network import BoundedNetwork
from tf_crobust.proofs.readers.builder import Builder

# Each op opens this many graphs that are compared, within so many draws. A drawn op follows it.
GRAPHS_PER_OP, DRAWS = 3, 20


class Dice:
    def __init__(self, *seed):
        self._rng = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self._rng.integers(len(options))]

    def whole(self, low, high, count=2):
        return self._rng.integers(low, np.add(high, 1), count).tolist()

    def normal(self, *shape):
        return self._rng.normal(size=shape).astype(np.float32)

    def statistics(self, channels):
        return [*self.normal(3, channels), abs(self.normal(channels)) + np.float32(0.1)]


def hold_reading_to_runtime(ops, run, read):
    """`run` gives a drawn graph and its outputs, and `read` the program of that graph."""
    for place, (name, first) in enumerate(ops.items()):
        compared = 0
        for seed in range(DRAWS):
            dice = Dice(place, seed)
            images = dice.normal(2, *dice.whole(6, 9), 4)
            chosen = first, dice.pick(*ops.values())
            if (ran := run(chosen, (place, seed, 0), images)) is None:
                continue
            try:
                program = read(ran[0], images.shape[1:])
            except UnsupportedError:
                continue
            logits = BoundedNetwork(program).logits(tf.constant(images))
            np.testing.assert_allclose(logits, ran[1], 1e-4, 1e-4, err_msg=f"{name}, seed {seed}")
            if (compared := compared + 1) == GRAPHS_PER_OP:
                break
        assert compared == GRAPHS_PER_OP, f"Most graphs that open with {name} were refused."


def channels_first(builder):
    return builder.transposed(builder.pixels, 0, 3, 1, 2)


def tf_padding(d):
    return d.pick("SAME", "VALID", [[0, 0], d.whole(0, 1), d.whole(0, 1), [0, 0]])


TENSORFLOW = {
    "conv": lambda x, d: tf.nn.conv2d(
        x, d.normal(*d.whole(1, 3), x.shape[3], 4), d.whole(1, 4), tf_padding(d)
    ),
    "dilated": lambda x, d: d.pick(tf.nn.conv2d, tf.nn.convolution)(
        x, d.normal(2, 2, x.shape[3], 2), 1, d.pick("SAME", "VALID"), dilations=d.whole(1, 2)
    ),
    "depthwise": lambda x, d: tf.nn.depthwise_conv2d(
        x, d.normal(2, 3, x.shape[3], 2), [1, *d.whole(1, 2, 1) * 2, 1], tf_padding(d)
    ),
    "max": lambda x, d: tf.nn.max_pool2d(x, d.whole(2, 3), d.whole(1, 4), tf_padding(d)),
    "mean": lambda x, d: tf.nn.avg_pool2d(x, d.whole(1, 3), d.whole(1, 4), d.pick("SAME", "VALID")),
    "batch norm": lambda x, d: tf.compat.v1.nn.fused_batch_norm(
        x, *d.statistics(x.shape[3]), d.pick(1e-3, 0.5), is_training=d.pick(False, False, True)
    )[0],
    "pad": lambda x, d: tf.pad(
        x,
        [[0, 0], d.whole(0, 1), d.whole(0, 2), [0, 0]],
        d.pick("CONSTANT", "REFLECT", "SYMMETRIC"),
    ),
    "product": lambda x, d: tf.matmul(
        x, d.normal(x.shape[3], x.shape[3]), transpose_b=d.pick(False, True)
    ),
    "reduce": lambda x, d: d.pick(tf.reduce_mean, tf.reduce_max, tf.reduce_sum)(
        x, d.pick(1, -2, [1, 3]), keepdims=True
    ),
    "rectify": lambda x, d: tf.clip_by_value(tf.nn.leaky_relu(x, d.pick(0.0, 0.3)), -0.2, 0.9),
    "arithmetic": lambda x, d: (d.normal(x.shape[3]) - x) / 3 + tf.nn.relu6(x * 5),
    "join": lambda x, d: tf.concat([x[:, ::-1], -x], d.pick(1, 2, -1))[:, 1:, :: d.pick(1, 2)],
}


def test_tensorflow_graphs():
    def run(ops, seed, images):
        def function(images):
            dice = Dice(*seed)
            outputs = ops[1](ops[0](images, dice), dice)
            return tf.reshape(outputs, [-1, np.prod(outputs.shape[1:], dtype=int)])

        try:
            outputs = function(tf.constant(images))
            tf.function(function, autograph=False).get_concrete_function(images)
        except (ValueError, tf.errors.InvalidArgumentError):  # The picture has become too small.
            return None
        return (function, outputs) if np.size(outputs) > 2 else None

    hold_reading_to_runtime(TENSORFLOW, run, support.program_of)


def test_pytorch_graphs():
    torch = pytest.importorskip("torch")
    from tf_crobust.proofs.readers import torch_graph

    functional = torch.nn.functional

    def normal(d, *shape):
        return torch.tensor(d.normal(*shape))

    def convolved(x, d):
        groups = d.pick(1, x.shape[1])
        weights = normal(d, 2 * groups, x.shape[1] // groups, *d.whole(1, 3))
        settings = d.whole(1, 3), d.whole(0, 2), d.whole(1, 2), groups
        return functional.conv2d(x, weights, d.pick(None, normal(d, 2 * groups)), *settings)

    def window(d):
        return d.whole(2, 3), d.whole(1, 3), d.whole(0, 1)

    def normalised(x, d):
        gain, offset, mean, variance = map(torch.tensor, d.statistics(x.shape[1]))
        learnt = d.pick(gain, None), d.pick(offset, None)
        return functional.batch_norm(x, mean, variance, *learnt, eps=d.pick(1e-5, 0.5))

    def through_a_view(x, d):
        x = x * 2
        x.transpose(2, 3).clamp_(min=d.pick(0, -0.5))
        return x

    ops = {
        "conv": convolved,
        "max": lambda x, d: functional.max_pool2d(
            x, *window(d), d.pick(1, 1, 1, 1, 2), d.pick(False, True)
        ),
        "mean": lambda x, d: functional.avg_pool2d(
            x, *window(d), d.pick(False, True), d.pick(False, True), d.pick(None, None, None, 3)
        ),
        "adaptive": lambda x, d: functional.adaptive_avg_pool2d(x, (d.pick(1, 2), 1)),
        "batch norm": normalised,
        "zeros": lambda x, d: functional.pad(x, d.whole(-1, 2, 4), value=d.pick(0, 0, 0.5)),
        "mirror": lambda x, d: functional.pad(x, d.whole(0, 2, 4), d.pick("reflect", "replicate")),
        "split": lambda x, d: torch.cat(x.split(d.pick(2, 3), 2)[::-1], 2),
        "split by sizes": lambda x, d: x.split([1, x.shape[3] - 1], 3)[d.pick(0, 1)],
        "stack": lambda x, d: torch.stack(x.unbind(1)[::-1], d.pick(1, 2, 3)),
        "linear": lambda x, d: functional.linear(x, normal(d, 5, x.shape[3]), normal(d, 5)),
        "reduce": lambda x, d: d.pick(x.mean, x.amax, x.sum)(d.pick(1, -1, (2, 3)), keepdim=True),
        "arithmetic": lambda x, d: torch.add(1 - x, x.relu() / 3, alpha=d.pick(1, 1, 2)),
        "rectify": lambda x, d: functional.hardtanh(functional.leaky_relu(x, d.pick(0.1, 2.0))),
        "in place": through_a_view,
    }

    def run(ops, seed, images):
        class Drawn(torch.nn.Module):
            def forward(self, images):
                dice = Dice(*seed)
                return ops[1](ops[0](images, dice), dice).flatten(1)

        try:
            outputs = Drawn()(torch.tensor(images.transpose(0, 3, 1, 2).copy()))
        except RuntimeError:  # The picture has become too small.
            return None
        return (Drawn(), outputs) if outputs.numel() > 2 else None

    def read(module, shape):
        graph, batch = load(module).graph((2, shape[2], *shape[:2]))
        builder = Builder(shape, batch)
        return builder.finished(torch_graph.read(graph, builder, channels_first(builder)))

    hold_reading_to_runtime(ops, run, read)


def onnx_window(d):
    size, mode = d.whole(1, 3), d.pick("NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    pads = {"pads": d.whole(0, np.subtract(size * 2, 1), 4)} if mode == "NOTSET" else {}
    return {"kernel_shape": size, "strides": d.whole(1, 4), "auto_pad": mode, **pads}


def onnx_conv(shape, d):
    window, groups = onnx_window(d), d.pick(1, shape[1])
    weights = d.normal(2 * groups, shape[1] // groups, *window["kernel_shape"])
    settings = window | {"group": groups, "dilations": d.pick([1, 1], [1, 1], [2, 1])}
    return "Conv", [weights, d.normal(2 * groups)][: d.pick(1, 2)], settings


# From the input's shape to the kind of a node, its further inputs, and its attributes.
ONNX = {
    "conv": onnx_conv,
    "max": lambda s, d: ("MaxPool", [], onnx_window(d) | {"ceil_mode": d.pick(0, 0, 1)}),
    "mean": lambda s, d: (
        "AveragePool",
        [],
        onnx_window(d) | {"ceil_mode": d.pick(0, 0, 1), "count_include_pad": d.pick(0, 1)},
    ),
    "batch norm": lambda s, d: ("BatchNormalization", d.statistics(s[1]), {"epsilon": 0.5}),
    "pad": lambda s, d: (
        "Pad",
        [[0, 0, *d.whole(0, 2), 0, 0, *d.whole(0, 2)], np.float32(d.pick(0, 0, 0.5))],
        {"mode": d.pick("constant", "reflect", "edge")},
    ),
    "slice": lambda s, d: (
        "Slice",
        [*d.pick([[1], [99]], [[-1], [-99]]), [2], [d.pick(2, -1)]],
        {},
    ),
    "gather": lambda s, d: ("Gather", [[-1, 0, 0]], {"axis": d.pick(1, 2, -1)}),
    "shuffle": lambda s, d: ("DepthToSpace", [], {"blocksize": 2, "mode": d.pick("DCR", "CRD")}),
    "product": lambda s, d: ("MatMul", [d.normal(s[3], 3)], {}),
    "reduce": lambda s, d: (d.pick("ReduceMean", "ReduceMax"), [], {"axes": d.pick([1], [-1, 2])}),
    "leaky": lambda s, d: ("LeakyRelu", [], d.pick({}, {"alpha": 0.4})),
    "clip": lambda s, d: ("Clip", [np.float32(-0.3), np.float32(0.8)][: d.pick(1, 2)], {}),
    "arithmetic": lambda s, d: (d.pick("Add", "Sub", "Mul"), [d.normal(s[1], 1, s[3])], {}),
}


def test_onnx_graphs(tmp_path):
    pytest.importorskip("onnx")
    import onnxruntime

    from tf_crobust.proofs.readers import onnx_graph

    def run(ops, seed, images):
        dice, nodes, constants, path = Dice(*seed), [], {}, tmp_path / "drawn.onnx"
        outputs = inputs = images.transpose(0, 3, 1, 2)
        opset = dice.pick(11, 13, 17)
        for place, op in enumerate(ops):
            kind, further, attributes = op(outputs.shape, dice)
            named = {f"constant_{place}_{n}": array for n, array in enumerate(further)}
            nodes.append((kind, [("x", "t")[place], *named], [("t", "u")[place]], attributes))
            constants |= named
            save_onnx(path, nodes, constants, inputs.shape, nodes[-1][2][0], opset)
            try:
                [outputs] = onnxruntime.InferenceSession(path).run(None, {"x": inputs})
            except Exception:  # ONNX Runtime has no common class for its errors.
                return None
            if outputs.size <= 2:
                return None
        return path, outputs.reshape(2, -1)

    def read(path, shape):
        loaded = load(path)
        loaded.call(tf.zeros(loaded.spec.shape))  # The first call finds the output.
        model, batch = loaded.graph((2,))
        builder = Builder(shape, batch)
        return builder.finished(onnx_graph.read(model, builder, channels_first(builder)))

    onnxruntime.set_default_logger_severity(4)
    hold_reading_to_runtime(ONNX, run, read)
