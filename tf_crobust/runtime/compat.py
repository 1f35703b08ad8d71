"""Everything that differs between Keras 3 and Keras 2.15."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_crobust.errors import UserError

KERAS_3 = not keras.__version__.startswith("2.")
register = keras.saving.register_keras_serializable(package="tf_crobust")


def refuse_other_backend() -> None:
    """Keras chooses its back end once, as it is imported, and our graphs need TensorFlow."""
    if (backend := keras.backend.backend()) != "tensorflow":
        raise UserError(
            f"Keras is running on {backend}, and tf_crobust needs it on TensorFlow: set "
            "KERAS_BACKEND=tensorflow before Python starts. A .keras file opens on any back end."
        )


def all_layers(network: keras.Model) -> list[keras.layers.Layer]:
    """The network and every layer in it, however deeply nested."""
    return list(network._flatten_layers())


def _set_policy(layer: keras.layers.Layer, name: str) -> None:
    if KERAS_3 and isinstance(layer, keras.layers.Layer):  # It may be one of `tf_keras`.
        layer.dtype_policy = name
    else:
        layer._set_dtype_policy(name)


@contextlib.contextmanager
def in_float32(network: keras.Model) -> Iterator[None]:
    """Makes a mixed-precision network compute in float32 for a while."""
    policies = [(layer, layer.dtype_policy.name) for layer in all_layers(network)]
    mixed = [(layer, name) for layer, name in policies if name.startswith("mixed_")]
    for layer, _ in mixed:
        _set_policy(layer, "float32")
    try:
        yield
    finally:
        for layer, name in mixed:
            _set_policy(layer, name)


def with_precision(network: keras.Model, precision: str) -> keras.Model:
    """The network set to compute in `precision`, but for its last layer with weights."""
    body = "float32" if precision == "float32" else f"mixed_{precision}"
    layers = [layer for layer in network.layers if not isinstance(layer, keras.layers.InputLayer)]
    head = max((place for place, layer in enumerate(layers) if layer.weights), default=0)
    policies = {
        layer.name: body if place < head else "float32" for place, layer in enumerate(layers)
    }
    if KERAS_3 or precision == "float32":
        _set_policy(network, "float32")
        for place, layer in enumerate(layers):
            for inner in all_layers(layer):
                _set_policy(inner, policies[layer.name])
            if place == head and isinstance(layer, keras.Model):
                with_precision(layer, precision)
        return network

    # Keras 2 decides whether a variable can be cast when it makes it.
    def recast(layer: keras.layers.Layer) -> keras.layers.Layer:
        config = layer.get_config()
        if "dtype" in config and not isinstance(layer, keras.Model):
            config["dtype"] = policies[layer.name]
        return type(layer).from_config(config)

    clone = keras.models.clone_model(network, clone_function=recast)
    clone.set_weights(network.get_weights())
    return clone


def computes_in_float16(network: keras.Model) -> bool:
    """Whether its losses need scaling."""
    return any(layer.compute_dtype == "float16" for layer in all_layers(network))


@contextlib.contextmanager
def seeded_layers(network: keras.Model, seed: tf.Tensor) -> Iterator[None]:
    """Makes dropout and its kin draw from `seed`, not from a state that checkpoints lack."""
    draws = itertools.count()

    def next_seed() -> tf.Tensor:
        return tf.random.experimental.stateless_fold_in(seed, next(draws))

    patched = []
    for layer in all_layers(network):
        for generator in getattr(layer, "_seed_generators", ()):
            generator.state.assign(tf.cast(next_seed(), generator.state.dtype))
        if generator := getattr(layer, "_random_generator", None):
            generator._maybe_init()
            patched.append((generator, dict(vars(generator))))
            vars(generator).update(_rng_type="stateless", make_seed_for_stateless_op=next_seed)
    try:
        yield
    finally:
        for generator, attributes in patched:
            vars(generator).clear()
            vars(generator).update(attributes)


@contextlib.contextmanager
def replaced_calls(calls: Sequence[tuple[Any, Callable[..., Any]]]) -> Iterator[None]:
    """Gives each of these layers another `call` for a while."""
    for layer, call in calls:
        vars(layer)["call"] = call
    try:
        yield
    finally:
        for layer, _ in calls:
            vars(layer).pop("call", None)


def without_augmentation(network: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Keeps Keras's random image layers idle. They would move an image away from its attack."""
    layers = filter(is_augmentation, all_layers(network))
    return replaced_calls([(one, functools.partial(_in_inference, one.call)) for one in layers])


def is_augmentation(layer: Any) -> bool:
    """Whether it is one of Keras's preprocessing layers that act only in training."""
    homes = [kind.__module__ for kind in type(layer).__mro__]
    is_preprocessing = any(home.startswith("keras.") and ".preprocessing" in home for home in homes)
    return is_preprocessing and "training" in inspect.signature(type(layer).call).parameters


def _in_inference(call: Any, inputs: Any, *_: Any, **__: Any) -> Any:
    return call(inputs, training=False)


def to_be_maximised(metrics: list[Any]) -> list[Any]:
    """The metrics as a model should list them, for callbacks to know that higher is better."""
    if not KERAS_3:  # It goes by their names.
        return metrics
    from keras.src.trainers.compile_utils import MetricsList

    for metric in metrics:
        metric._direction = "up"
    group = MetricsList(metrics)
    group.result = group.get_result
    return [group]


def compiled_metrics(model: keras.Model) -> list[Any]:
    """Those that `compile` was given, as the model should list them."""
    if KERAS_3:
        return list(filter(None, [getattr(model, "_compile_metrics", None)]))
    return model.compiled_metrics.metrics if model.compiled_metrics else []


def updated_metrics(model: keras.Model, labels: Any, scores: Any) -> dict[str, Any]:
    """Adds a batch to those metrics, and returns their results."""
    if not KERAS_3:
        model.compiled_metrics.update_state(labels, scores)
        return {metric.name: metric.result() for metric in compiled_metrics(model)}
    for group in compiled_metrics(model):
        group.update_state(labels, scores)
        return group.result()
    return {}


def without_autotuning(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """tf.data's autotuner often sleeps through an epoch's end, which stalls for up to a minute."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def scale_loss(optimizer: Any, loss: tf.Tensor) -> tf.Tensor:
    """The loss times the optimiser's scale, if it has one."""
    if KERAS_3:
        return optimizer.scale_loss(loss)
    return optimizer.get_scaled_loss(loss) if hasattr(optimizer, "get_scaled_loss") else loss


def apply_scaled_gradients(optimizer: Any, gradients: list[tf.Tensor], weights: list[Any]) -> None:
    """An update by gradients of what `scale_loss` gave."""
    if hasattr(optimizer, "get_unscaled_gradients"):
        gradients = optimizer.get_unscaled_gradients(gradients)
    optimizer.apply_gradients(zip(gradients, weights, strict=True))


def optimizer_variables(optimizer: Any, weights: list[Any]) -> list[Any]:
    """All of the optimiser's state, its loss scale included; builds it if need be."""
    if KERAS_3:
        if not optimizer.built:
            optimizer.build(weights)
        return list(optimizer.variables)
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    inner.build(weights)
    if inner is optimizer:
        return list(inner.variables)
    return [*inner.variables, optimizer._loss_scale.current_loss_scale, optimizer.dynamic_counter]


def schedule_of(optimizer: Any) -> Any:
    """The schedule that the optimiser was given as its learning rate."""
    return getattr(optimizer, "inner_optimizer", optimizer)._learning_rate


def slot_of(optimizer: Any, variable: Any) -> int:
    """Where the optimiser keeps its state for a variable."""
    if KERAS_3:
        return optimizer._get_variable_index(variable)
    return optimizer._index_dict[optimizer._var_key(variable)]


def optimizer_options() -> dict[str, Any]:
    """Keras 2 would compile each variable's update on its own, which only costs time."""
    return {} if KERAS_3 else {"jit_compile": False}


def layer_calls(model: keras.Model) -> list[tuple[Any, list[Any], Any, dict[str, Any]]] | None:
    """A functional model's calls in order, as (layer, inputs, output, keyword arguments).

    None for a model that is not plainly functional, as its own code may do anything.
    """
    if type(model).__name__ != "Functional" or not type(model).__module__.startswith("keras."):
        return None
    return [
        (node.operation, node.input_tensors, node.outputs[0], node.arguments.kwargs)
        if KERAS_3
        else (node.layer, node.keras_inputs, tf.nest.flatten(node.outputs)[0], node.call_kwargs)
        for node in nodes_in_order(model)
    ]


def nodes_in_order(model: keras.Model) -> list[Any]:
    """Each call of a layer in a functional model, after those that it depends on."""
    depths = sorted(model._nodes_by_depth.items(), reverse=True)
    return [node for _, nodes in depths for node in nodes if not node.is_input]
