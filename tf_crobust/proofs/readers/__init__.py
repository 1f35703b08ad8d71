"""Read the graph that a model really runs. Each library has one rule for each op that it knows."""

import importlib

import tensorflow as tf

from tf_crobust.errors import first_line
from tf_crobust.models.classifier import Classifier
from tf_crobust.proofs.program import Program, UnsupportedError
from tf_crobust.proofs.readers import shared, tensorflow_graph
from tf_crobust.proofs.readers.builder import Builder
from tf_crobust.runtime import compat

# With two images, an op that mixes them shows itself.
_BATCH = 2


def read(classifier: Classifier) -> Program:
    """The program from pixels in [0, 1] to the scores. An op without a rule is refused by name."""
    adapter = classifier.adapter
    _refuse_mixed_policy(classifier)
    shared.refuse_other_type(adapter.input_dtype.name)
    if adapter.model.graph is None:
        if classifier.flat is None:
            raise UnsupportedError("it keeps state, or TensorFlow cannot trace it")
        return tensorflow_graph.program_of(classifier.flat, adapter.fixed_batch or _BATCH)
    try:
        graph, batch = adapter.model.graph((adapter.fixed_batch or _BATCH, *adapter.layout.shape))
    except Exception as error:
        raise UnsupportedError(f"its graph cannot be traced ({first_line(error)})") from error
    builder, spec = Builder(adapter.image_shape, batch), tf.TensorSpec([None, *adapter.image_shape])
    preparing = tf.function(adapter.prepare, autograph=False).get_concrete_function(spec)
    inputs = tensorflow_graph.read(builder, preparing.inputs[0], preparing.outputs[0])
    library = "onnx" if type(graph).__module__.startswith("onnx") else "torch"
    reader = importlib.import_module(f"{__name__}.{library}_graph")
    return builder.finished(reader.read(graph, builder, inputs))


def _refuse_mixed_policy(classifier: Classifier) -> None:
    """We call a Keras model in float32, so its graph does not show its own policy."""
    model = classifier.adapter.model
    if model.network is None or model.record is not None:  # Ours are exported in float32.
        return
    if types := {layer.compute_dtype for layer in compat.all_layers(model.network)} - {"float32"}:
        raise UnsupportedError(
            f"it computes in {min(types)}, as under a mixed policy or with an Input of that type. "
            "Build it in float32, and give it these weights"
        )
