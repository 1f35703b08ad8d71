"""A timm or Transformers image classifier, from the Hub or a folder, with its own preprocessing.

Only configurations and safetensors files are fetched, so no code or pickle from the Hub can run.
"""

import dataclasses
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tf_crobust.config import DataConfig
from tf_crobust.data import pictures
from tf_crobust.errors import UserError, first_line
from tf_crobust.models.protocol import Loaded
from tf_crobust.store import files

_PREFIX = "hf://"
_FETCHED = ["config.json", "preprocessor_config.json", "model*.safetensors", "model*.index.json"]
# Trial pictures, in shares of the model's side. Their crops' offsets round in both directions.
_TRIAL_SIZES = ((1.5, 1.21), (1.13, 1.7), (0.6, 0.77), (1.31, 1.02), (1.0, 1.44), (2.1, 1.57))
_HALF_A_LEVEL = 0.5 / 255


class _Published(NamedTuple):
    """A module that takes normalised pixels, and the `DataConfig` fields that size its images."""

    module: Any
    mean: Any
    std: Any
    sizing: dict[str, Any]
    class_names: list[str] | None


def is_name(model: Any) -> bool:
    """Whether it is `hf://OWNER/NAME`, perhaps with `@REVISION`."""
    return isinstance(model, str) and model.startswith(_PREFIX)


def is_folder(path: str) -> bool:
    """Whether the folder holds a model as the Hub does. A run's record has the same name."""
    config = files.join(path, "config.json")
    text = files.read_bytes(config) if files.gfile.exists(config) else b""
    return b'"architecture"' in text or b'"model_type"' in text


def own_weights(state: dict[str, Any]) -> dict[str, Any]:
    """From the state dict of a module that `load` made, that of the published one within it."""
    return {
        name.removeprefix("module."): t for name, t in state.items() if name.startswith("module.")
    }


def load(name: str, weights: dict[str, Any] | None = None) -> Loaded:
    """The model of that name or folder, from pixels in [0, 1], with its sizing and its classes.

    Args:
        weights: a state dict to take the place of the published one.
    """
    try:
        import torch
        from huggingface_hub import snapshot_download

        from tf_crobust.models.torch import backend as torch_backend

        folder = Path(name)
        if is_name(name):
            repository, _, revision = name.removeprefix(_PREFIX).partition("@")
            folder = Path(
                snapshot_download(repository, revision=revision or None, allow_patterns=_FETCHED)
            )
        if not any(folder.glob("model*.safetensors")):
            raise ValueError("it has no model.safetensors, and other weights can hold code")
        config = json.loads((folder / "config.json").read_bytes())
        published = _of_timm(folder) if "architecture" in config else _of_transformers(folder)
        if weights:
            published.module.load_state_dict(weights)
    except ImportError as error:
        raise UserError(
            f'{name} needs an extra ({first_line(error)}): pip install ".[hub]" in the checkout.'
        ) from error
    except Exception as error:
        raise UserError(
            f"Cannot load {name} as an image classifier: {first_line(error)}. If you trust it, "
            "build it in a function of your own, and give that as module:function."
        ) from error

    class Normalising(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module = published.module
            for key in ("mean", "std"):
                values = torch.tensor(getattr(published, key), dtype=torch.float32)
                self.register_buffer(key, values.reshape(-1, 1, 1))

        def forward(self, images: Any) -> Any:
            return self.module((images - self.mean) / self.std)

    module = Normalising().requires_grad_(False).to("cuda" if torch.cuda.is_available() else "cpu")
    record, names = {"settings": {"data": published.sizing}}, published.class_names
    loaded = dataclasses.replace(torch_backend.of_module(module, None), path=name, record=record)
    return dataclasses.replace(loaded, class_names=names, scales_pixels=True)


def _of_timm(folder: Path) -> _Published:
    import timm
    from safetensors.torch import load_file

    module = timm.create_model(f"local-dir:{folder}")
    module.load_state_dict(load_file(folder / "model.safetensors"))
    if not module.num_classes:
        raise ValueError("it gives features, and no classes")
    known = timm.data.resolve_data_config(model=module)
    channels, height, width = known["input_size"]
    sizing: dict[str, Any] = {"image_size": (height, width)}
    if known["crop_mode"] == "center":
        sizing = {"crop": height, "resize": int(height / known["crop_pct"])}
    names = module.pretrained_cfg.get("label_names")
    if not names and (subset := timm.data.infer_imagenet_subset(module)):
        names = timm.data.ImageNetInfo(subset).label_descriptions(detailed=False)
    sizing |= {"interpolation": known["interpolation"], "channels": channels}
    published = _Published(module, known["mean"], known["std"], sizing, names)
    return _matched(published, timm.data.create_transform(**known))


def _of_transformers(folder: Path) -> _Published:
    import transformers

    safely = {"trust_remote_code": False, "local_files_only": True}
    module, loading = transformers.AutoModelForImageClassification.from_pretrained(
        folder, use_safetensors=True, output_loading_info=True, **safely
    )
    if loading["missing_keys"]:
        raise ValueError("it has no trained weights for a classifier")
    # A processor has two forms, which round a resized pixel differently. We resize with Pillow.
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", **safely)
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    normalises = getattr(processor, "do_normalize", False)
    stated = (processor.image_mean, processor.image_std) if normalises else (0.0, 1.0)
    mean, std = map(np.atleast_1d, stated)
    if getattr(processor, "include_top", False):  # EfficientNet's divides twice.
        std = std**2
    names = [module.config.id2label[label] for label in range(module.config.num_labels)]
    sizing = _sizing(processor) | {"channels": getattr(module.config, "num_channels", 3)}
    sizing["interpolation"] = Image.Resampling(processor.resample).name.lower()
    published = _Published(module.float(), mean / scale, std / scale, sizing, names)
    return _matched(published, lambda picture: processor(picture).pixel_values[0])


def _sizing(processor: Any) -> dict[str, Any]:
    size, share = dict(processor.size), getattr(processor, "crop_pct", None)
    if not (side := size.get("shortest_edge")):
        return {"image_size": (size["height"], size["width"])}
    if share and side >= 384:  # ConvNeXt's processor, which ResNets use too, then stretches.
        return {"image_size": (side, side)}
    if type(processor).__name__.startswith("Levit"):
        side = int(256 / 224 * side)
    crop, resize = (side, int(side / share)) if share else (processor.crop_size["height"], side)
    return {"crop": crop, "resize": resize, "crop_rounding": "down"}


def _matched(published: _Published, process: Callable[[Image.Image], Any]) -> _Published:
    """The model, once our pictures have proved to be those that its own processor makes."""
    config, draws = DataConfig("trial", **published.sizing), np.random.default_rng(0)
    shape: Any = (*(config.final_size or ()), config.channels)
    for shares in _TRIAL_SIZES:
        size = [*(int(share * shape[0]) for share in shares), shape[2]]
        picture = Image.fromarray(draws.integers(256, size=size, dtype=np.uint8).squeeze())
        picture.save(file := io.BytesIO(), "BMP")
        ours = pictures.decode_as(config, pictures.Embedded("trial", file.getvalue), shape, 0) / 255
        theirs = np.asarray(process(picture)).transpose(1, 2, 0) * published.std + published.mean
        if ours.shape != theirs.shape or abs(ours - theirs).max() > _HALF_A_LEVEL:
            raise ValueError("its processor makes other pictures than our resizing and crop can")
    return published
