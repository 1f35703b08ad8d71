"""A timm or Transformers image classifier from the Hugging Face Hub, with its own preprocessing.

Only configurations and safetensors files are fetched, so no code or pickle from the Hub can run.
"""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from tf_crobust.errors import UserError, first_line
from tf_crobust.models.protocol import Loaded
from tf_crobust.store import files

_PREFIX = "hf://"
_FETCHED = ["config.json", "preprocessor_config.json", "model*.safetensors", "model*.index.json"]
# By Pillow's numbers for them.
_RESAMPLINGS = {2: "bilinear", 3: "bicubic"}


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


def load(name: str) -> Loaded:
    """The model of that name or folder, from pixels in [0, 1], with its sizing and its classes."""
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
    except ImportError as error:
        raise UserError(
            f'{name} needs an extra ({first_line(error)}): pip install ".[hub]" in the checkout.'
        ) from error
    except Exception as error:
        raise UserError(
            f"Cannot load {name} as an image classifier: {first_line(error)}."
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
    if known["crop_mode"] == "center" and height == width:
        sizing = {"crop": height, "resize": math.floor(height / known["crop_pct"])}
    elif known["crop_mode"] == "squash" and known["crop_pct"] == 1:
        sizing = {"image_size": (height, width)}
    else:
        raise ValueError(f"its cropping, {known['crop_mode']} at {known['crop_pct']}, has no flags")
    names = module.pretrained_cfg.get("label_names")
    if not names and (subset := timm.data.infer_imagenet_subset(module)):
        names = timm.data.ImageNetInfo(subset).label_descriptions(detailed=False)
    sizing |= {"interpolation": known["interpolation"], "channels": channels}
    return _Published(module, known["mean"], known["std"], sizing, names)


def _of_transformers(folder: Path) -> _Published:
    import transformers

    safely = {"trust_remote_code": False, "local_files_only": True}
    module, loading = transformers.AutoModelForImageClassification.from_pretrained(
        folder, use_safetensors=True, output_loading_info=True, **safely
    )
    if loading["missing_keys"]:
        raise ValueError("it has no trained weights for a classifier")
    processor = transformers.AutoImageProcessor.from_pretrained(folder, **safely)
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    normalises = getattr(processor, "do_normalize", False)
    mean, std = (processor.image_mean, processor.image_std) if normalises else ([0.0], [1.0])
    if getattr(processor, "do_flip_channel_order", False) or getattr(
        processor, "rescale_offset", False
    ):
        raise ValueError("its processor does more than resize, crop and normalise")
    names = [module.config.id2label[label] for label in range(module.config.num_labels)]
    sizing = _sizing(processor) | {"interpolation": _RESAMPLINGS[int(processor.resample)]}
    sizing["channels"] = getattr(module.config, "num_channels", 3)
    mean, std = ([value / scale for value in values] for values in (mean, std))
    return _Published(module.float(), mean, std, sizing, names)


def _sizing(processor: Any) -> dict[str, Any]:
    size, share = dict(processor.size), getattr(processor, "crop_pct", None)
    crop = dict(processor.crop_size) if getattr(processor, "do_center_crop", False) else {}
    if side := size.get("shortest_edge"):
        if share and not crop:  # ConvNeXt's processor, which ResNets use too.
            return (
                {"crop": side, "resize": int(side / share)}
                if side < 384
                else {"image_size": (side, side)}
            )
        if crop and crop["height"] == crop["width"] and not share:
            return {"crop": crop["height"], "resize": side}
    elif size.get("height") and (not crop or crop["height"] == size["height"]):
        return {"image_size": (size["height"], size["width"])}
    raise ValueError("its processor resizes and crops in a way that has no flags")
