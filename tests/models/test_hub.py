"""Models by name give the scores of their own libraries. A folder stands in for the Hub."""

import json

import numpy as np
import pytest
from PIL import Image

import tf_crobust as cr

torch, timm, transformers = map(pytest.importorskip, ("torch", "timm", "transformers"))


@pytest.fixture
def published(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path / "hub")
    torch.manual_seed(0)
    (tmp_path / "photos").mkdir()
    for number, size in enumerate([(61, 45), (48, 88), (50, 50), (59, 45)]):
        noise = np.random.default_rng(number).integers(256, size=(6, 6, 3), dtype=np.uint8)
        Image.fromarray(noise).resize(size).save(tmp_path / "photos" / f"{number}.png")
    return tmp_path / "hub"


def measured(published, model="hf://team/model"):
    data, config = {"dataset": published.parent / "photos"}, cr.AttackConfig(["none"])
    return cr.evaluate_dataset(model, data, {"epsilon": 0.01}, config)


def assert_same_scores(published, scores_of):
    found, photos = measured(published), sorted((published.parent / "photos").iterdir())
    with torch.no_grad():
        scores = np.concatenate([scores_of(Image.open(path)) for path in photos])
    expected = cr.losses.margin(scores, scores.argmax(axis=1))
    np.testing.assert_allclose(found.details["clean_margin"], expected, rtol=1e-4)
    assert (found.class_names, found.measure) == (["cat, feline", "dog", "eel"], "stability")
    with pytest.raises(cr.UserError, match="name hf://team/model again"):
        cr.verify(found)
    assert cr.verify(found, "hf://team/model")


def test_a_timm_model(published):
    module = timm.create_model("test_resnet", num_classes=3).eval()
    module.pretrained_cfg |= {
        "input_size": (3, 32, 32),
        "crop_pct": 0.9,
        "interpolation": "bicubic",
    }
    names = {"label_names": ["cat, feline", "dog", "eel"]}
    timm.models._hub.save_for_hf(module, published, names, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=module))
    assert_same_scores(published, lambda picture: module(transform(picture)[None]))


def saved_by_transformers(published, kind="ConvNext", **settings):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    config = transformers.ResNetConfig(**sizes, id2label={0: "cat, feline", 1: "dog", 2: "eel"})
    module = transformers.ResNetForImageClassification(config).eval()
    settings = {"size": {"shortest_edge": 32}} | settings
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    module.save_pretrained(published)
    processor.save_pretrained(published)
    return lambda picture: module(**processor(picture, return_tensors="pt")).logits


SQUARE = {"height": 32, "width": 32}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvNext", {"crop_pct": 0.875}),  # The last photo's crop begins 7.5 pixels in.
        ("Levit", {"crop_size": SQUARE}),
        ("EfficientNet", {"size": SQUARE, "resample": 0}),
    ],
)
def test_a_transformers_model(published, kind, settings):
    assert_same_scores(published, saved_by_transformers(published, kind, **settings))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("ViT", {"size": SQUARE, "do_resize": False}), ("MobileViT", {"crop_size": SQUARE})],
)
def test_a_processor_that_makes_other_pictures_is_refused(published, kind, settings):
    saved_by_transformers(published, kind, **settings)
    with pytest.raises(cr.UserError, match="makes other pictures.*module:function"):
        measured(published)


def test_a_local_folder_is_the_same_model(published):
    saved_by_transformers(published)
    local, named = measured(published, published), measured(published)
    assert (local.fingerprints, local.class_names) == (named.fingerprints, named.class_names)
    with pytest.raises(cr.UserError, match="scales them itself"):
        cr.evaluate(published, np.zeros((2, 32, 32, 3)), None, cr.ThreatModel(0), input_range=255)


def test_neither_a_pickle_nor_remote_code_is_run(published):
    saved_by_transformers(published)
    (published / "own.py").write_text("raise SystemExit")
    own = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Model"}
    (published / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": own}))
    with pytest.raises(cr.UserError, match="custom code"):
        measured(published)
    (published / "model.safetensors").rename(published / "pytorch_model.bin")
    with pytest.raises(cr.UserError, match="no model.safetensors"):
        measured(published)
