"""An ONNX file. ONNX Runtime gives every score, and a PyTorch copy of the graph the gradients."""

import re
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crobust.errors import UserError, first_line
from tf_crobust.models.adapter import agree
from tf_crobust.models.protocol import Loaded
from tf_crobust.models.torch_backend import TorchFunction, class_scores, with_gradient
from tf_crobust.store import files

_WITHOUT_SLOPE = re.compile(r"Round|Floor|Ceil|Sign|ArgM..|Hardmax|.*Quant.*|QLinear.*|.*Integer")
_PROBED_SIDE = 64


def of_file(path: str, output_key: str | None) -> Loaded:
    """A graph that cannot be differentiated gets a warning, and gradients of zero."""
    try:
        import onnx
        import onnxruntime
    except ImportError as error:
        raise UserError(
            'ONNX models need the onnx extra: pip install "tf_crobust[onnx]".'
        ) from error
    try:
        graph = (
            onnx.load(path)
            if files.is_local(path)
            else onnx.load_from_string(files.read_bytes(path))
        )
        content, options = graph.SerializeToString(), onnxruntime.SessionOptions()
        # Idle threads that spin would take the cores from PyTorch's.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = 4
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:
        raise UserError(f"ONNX Runtime cannot load {path}: {first_line(error)}.") from error
    if len(inputs := session.get_inputs()) != 1:
        raise UserError(f"{path} has {len(inputs)} inputs; it must take images alone.")
    names = [output.name for output in session.get_outputs()]
    kind = inputs[0].type.removeprefix("tensor(").removesuffix(")")
    shape = [side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape]
    spec = tf.TensorSpec(shape, tf.as_dtype({"float": "float32"}.get(kind, kind)))

    def scores(images: np.ndarray) -> np.ndarray:
        outputs = dict(zip(names, session.run(None, {inputs[0].name: images}), strict=True))
        return np.asarray(class_scores(outputs, output_key), np.float32)

    fingerprint = f"files:{files.fingerprint(content)}"
    try:
        exact, quick = _in_torch(graph, spec, scores, output_key)
    except _NoGradientError as cause:
        warning = f"The ONNX graph cannot be differentiated ({cause}), so attacks had no gradient."
        call = with_gradient(scores, lambda images, _: np.zeros_like(images))
        return Loaded(call, spec, fingerprint=fingerprint, warnings=(warning,))
    return Loaded(
        exact.in_graph(scores), spec, fingerprint=fingerprint, quick_call=quick.in_graph()
    )


class _NoGradientError(Exception):
    pass


def _in_torch(
    graph: Any, spec: tf.TensorSpec, scores: Any, output_key: str | None
) -> list[TorchFunction]:
    """The copy in float32 and in bfloat16, once it is seen to give the file's own scores."""
    import onnx2pytorch

    names = [output.name for output in graph.graph.output]
    key = str(names.index(output_key)) if output_key in names else None
    key = key or (str(names.index("logits")) if "logits" in names else None)
    sides = [side or _PROBED_SIDE for side in spec.shape[1:]]
    sample = np.random.default_rng(0).random([spec.shape[0] or 2, *sides]).astype(spec.dtype.name)
    stairs = sorted(
        {node.op_type for node in graph.graph.node if _WITHOUT_SLOPE.fullmatch(node.op_type)}
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            module = (
                onnx2pytorch.ConvertModel(graph, experimental=True).eval().requires_grad_(False)
            )
            copies = [TorchFunction(module, key, quick) for quick in (False, True)]
            copied = copies[0].scores(sample)
            has_slope = (
                copies[0].gradient(sample, np.random.default_rng(1).normal(size=copied.shape)).any()
            )
    except Exception as error:
        raise _NoGradientError(", ".join([first_line(error), *stairs])) from error
    if stairs and not has_slope:
        raise _NoGradientError(f"its {', '.join(stairs)} has no slope")
    if not agree(scores(sample), copied, 1e-3):
        kinds = sorted({node.op_type for node in graph.graph.node})
        raise _NoGradientError(f"PyTorch computes one of {', '.join(kinds)} in another way")
    return copies
