"""An ONNX file. ONNX Runtime gives every score, and a PyTorch copy of the graph the gradients."""

import contextlib
import dataclasses
import functools
import os
import tempfile
import warnings
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf

from tf_crobust.errors import UserError, first_line
from tf_crobust.models.onnx import graphs as onnx_graphs
from tf_crobust.models.outputs import agree, name_of_scores
from tf_crobust.models.protocol import Copies, Loaded, on_host
from tf_crobust.store import files

# How far the float32 copy's scores may lie from the file's, as a share of the largest.
_TOLERANCE, _ROUNDED_TOLERANCE = 2e-2, 0.25
_PROVIDERS = ["CPUExecutionProvider"]


def of_file(path: str, output_key: str | None) -> Loaded:
    """Any file that ONNX Runtime can run on the CPU."""
    try:
        model = _read(path)
        session = _Session(model, output_key)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"ONNX Runtime cannot load {path}: {first_line(error)}.") from error
    fingerprint = f"files:{files.fingerprint(model.SerializeToString())}"
    onnx_graphs.sort_nodes(model.graph)
    scores, copies = on_host(session.scores), functools.partial(_copies, model, session)
    graph = functools.partial(_graph, model, session)
    return Loaded(scores, session.spec, fingerprint=fingerprint, copies=copies, graph=graph)


def _graph(model: onnx.ModelProto, session: "_Session", shape: tuple[int, ...]) -> tuple[Any, int]:
    """The nodes that give the scores, with no functions."""
    if model.functions:  # ONNX's own inliner forgets their default attributes.
        with tempfile.TemporaryDirectory() as folder:
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.optimized_model_filepath = os.path.join(folder, "inlined.onnx")
            onnxruntime.InferenceSession(model.SerializeToString(), options, _PROVIDERS)
            model = onnx.load(options.optimized_model_filepath)
    return onnx_graphs.extracted(model, session.output), 1 if session.one_at_a_time else shape[0]


def _read(path: str) -> onnx.ModelProto:
    """With all its external data, which ONNX Runtime would look for in the working folder."""
    model = onnx.load_from_string(files.read_bytes(path))
    tensors = onnx_graphs.parts_of(model, onnx.TensorProto)
    for tensor in filter(onnx.external_data_helper.uses_external_data, tensors):
        if not files.is_local(path):
            raise UserError(f"{path} keeps its weights in other files: copy them all to a disk.")
        onnx.external_data_helper.load_external_data_for_tensor(tensor, os.path.dirname(path))
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
    return model


class _Session:
    """Runs a graph. One that is made for a single image gets its images one at a time."""

    def __init__(self, model: onnx.ModelProto, output_key: str | None) -> None:
        options = onnxruntime.SessionOptions()
        # Idle threads that spin would take the cores from PyTorch's.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = 4
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, _PROVIDERS)
        if len(inputs := self._session.get_inputs()) != 1:
            raise UserError(f"The ONNX graph has {len(inputs)} inputs; it must take images alone.")
        self._input, self.output = inputs[0].name, output_key
        kind = inputs[0].type.removeprefix("tensor(").removesuffix(")")
        dtype = tf.as_dtype({"float": "float32"}.get(kind, kind))
        shape = [side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape]
        # Dynamic quantisation takes its scale from the whole batch, and so mixes the images.
        mixes = any(node.op_type.startswith("DynamicQuantize") for node in model.graph.node)
        self.one_at_a_time = shape[:1] == [1] or (mixes and shape[:1] == [None])
        shape = [None, *shape[1:]] if self.one_at_a_time else shape
        self.spec = tf.TensorSpec(shape or None, dtype)

    def scores(self, images: np.ndarray) -> np.ndarray:
        """The class scores in float32, for pixels of any type."""
        images = images.round() if self.spec.dtype.is_integer else images
        images = images.astype(self.spec.dtype.as_numpy_dtype)
        if not self.one_at_a_time:
            try:
                return self._run(images)
            except UserError:
                raise
            except Exception:  # A free batch axis may still meet a Reshape to one row.
                self._run(images[:1])
                self.one_at_a_time = True
        rows = [self._run(image[None]) for image in images]
        return np.concatenate([row if row.ndim > 1 else row.reshape(1, -1) for row in rows])

    def _run(self, images: np.ndarray) -> np.ndarray:
        names = [output.name for output in self._session.get_outputs()]
        outputs = dict(zip(names, self._session.run(None, {self._input: images}), strict=True))
        self.output = name_of_scores(outputs, self.output)
        if not np.issubdtype(getattr(outputs[self.output], "dtype", object), np.number):
            raise UserError(f"The ONNX output {self.output} holds no scores: see --output_key.")
        return outputs[self.output].astype(np.float32)


def _copies(model: onnx.ModelProto, whole: _Session, sample: np.ndarray) -> Copies:
    """ONNX Runtime gives the logits, and a copy that is seen to match them gives the gradients."""
    model, whole = _in_batches(model, whole, sample)
    assert whole.output is not None
    cut, head = onnx_graphs.up_to_logits(model, whole.output)
    scores = _Session(cut, None).scores if head else whole.scores
    try:
        copies, replaced = _in_torch(cut, sample, scores)
    except Exception as error:
        return Copies(on_host(scores), head=head, no_gradient=first_line(error))
    if not replaced:
        return dataclasses.replace(copies, head=head)
    # The plain copy already passes over the quantisation.
    bypassing, quick = copies.bypassing or copies.plain, copies.quick(bool(copies.bypassing))
    steps = ["quantisation", *copies.steps]
    return Copies(on_host(scores), bypassing, steps, lambda _: quick, head, copies.no_gradient)


def _in_batches(
    model: onnx.ModelProto, session: _Session, sample: np.ndarray
) -> tuple[onnx.ModelProto, _Session]:
    """A graph for one image, made to take many at once if it then gives the same scores."""
    if session.one_at_a_time:
        with contextlib.suppress(Exception):
            freed = onnx_graphs.with_free_batch(model)
            other = _Session(freed, session.output)
            scores, expected = (each.scores(sample).ravel() for each in (other, session))
            if not other.one_at_a_time and agree(expected, scores):
                return freed, other
    return model, session


def _in_torch(model: onnx.ModelProto, sample: np.ndarray, scores: Any) -> tuple[Copies, list[str]]:
    import onnx2pytorch
    import torch

    from tf_crobust.models.torch.copies import copies_of
    from tf_crobust.models.torch.function import TorchFunction

    smooth, replaced = onnx_graphs.in_float32(model)
    with warnings.catch_warnings(action="ignore"):
        module = onnx2pytorch.ConvertModel(smooth, experimental=True).eval().requires_grad_(False)

    def together(inputs: torch.Tensor) -> torch.Tensor:
        return module(inputs).reshape(len(inputs), -1)

    def one_at_a_time(inputs: torch.Tensor) -> torch.Tensor:
        return torch.cat([together(image[None]) for image in inputs])

    expected, like = scores(sample).reshape(len(sample), -1), torch.zeros(0)
    failure = "PyTorch computes one of its ops in another way"
    for forward in (together, one_at_a_time):
        try:
            copied = TorchFunction(forward, like).scores(sample)
        except Exception as error:
            failure = first_line(error)
            continue
        if agree(expected, copied, _ROUNDED_TOLERANCE if replaced else _TOLERANCE):
            return copies_of(forward, like, sample, scores), replaced
    raise ValueError(failure)
