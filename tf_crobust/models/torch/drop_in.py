"""Write and read the weights of a hardened PyTorch module, as a `.safetensors` file."""

from collections.abc import Mapping

import safetensors.torch
import torch

from tf_crobust.store import files, saving
from tf_crobust.store.ownership import claim_file


def write(
    state: dict[str, torch.Tensor], path: files.PathLike, extras: Mapping[str, bytes]
) -> None:
    """Writes a state dict. Transformers opens only a file that says it is PyTorch's."""
    metadata = {"format": "pt", **saving.as_metadata(extras)}
    files.write_bytes(claim_file(path), safetensors.torch.save(state, metadata))


def read(path: files.PathLike) -> dict[str, torch.Tensor]:
    """The state dict in such a file."""
    return safetensors.torch.load(files.read_bytes(path))
