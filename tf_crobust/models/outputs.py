"""Find the class scores among all that a model returns, in any library's tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tf_crobust.errors import UserError


def class_scores(outputs: Any, key: str | None) -> Any:
    """The output that `key` names, or that alone can be meant."""
    keyed = by_key(outputs)
    return keyed[key_of_scores(keyed, key)] if keyed else outputs


def by_key(outputs: Any) -> dict[Any, Any]:
    """Several outputs by their names or places; nothing for a single tensor."""
    if isinstance(outputs, tuple | list):
        outputs = outputs._asdict() if hasattr(outputs, "_asdict") else dict(enumerate(outputs))
    items = outputs.items() if isinstance(outputs, Mapping) else ()
    return {key: output for key, output in items if output is not None}


def key_of_scores(outputs: Mapping[Any, Any], name: str | None) -> Any:
    """As `name_of_scores`, where the keys may be places."""
    keys = {str(key): key for key in outputs}
    return keys[name_of_scores({text: outputs[key] for text, key in keys.items()}, name)]


def name_of_scores(outputs: Mapping[str, Any], key: str | None) -> str:
    """`key`, or else `logits`, or else the name of the only output that could hold scores."""
    fitting = [name for name, output in outputs.items() if could_be_scores(output)] or [*outputs]
    key = key or (fitting[0] if len(fitting) == 1 and "logits" not in outputs else "logits")
    if key not in outputs:
        raise UserError(
            f"The model returns {', '.join(sorted(outputs))}: "
            "name the class scores with --output_key."
        )
    return key


def could_be_scores(output: Any) -> bool:
    """Whether it holds floats, with at most one axis besides the batch's that is longer than 1."""
    if "float" not in str(getattr(output, "dtype", "")):
        return False
    if getattr(output.shape, "rank", 0) is None:
        return True
    return len(output.shape) > 0 and sum(side != 1 for side in output.shape[1:]) <= 1


def agree(first: np.ndarray, second: np.ndarray, tolerance: float = 1e-4) -> bool:
    """Whether two sets of scores differ by no more than that share of the largest."""
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return first.shape == second.shape and np.allclose(
        first, second, rtol=0, atol=tolerance * scale, equal_nan=True
    )
