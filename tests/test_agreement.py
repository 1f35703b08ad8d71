"""Every verb reads a model, its classes and its examples alike, however awkward they are."""

import dataclasses
import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from PIL import Image

import tf_crobust as cr
from tests import support

SHAPE, THREAT = (4, 6, 3), cr.ThreatModel(0.01, 0, 0)
VERBS = ("evaluate", "train", "tune", "study")


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with support.unoptimised():
        yield


def write_photos(names, counts=(40, 40, 40), splits=("train", "test")):
    """Class c is bright in channel c."""
    rng = np.random.default_rng(0)
    for split in splits:
        for channel, (name, count) in enumerate(zip(names, counts, strict=True)):
            for number in range(count):
                pixels = rng.integers(0, 60, SHAPE, np.uint8)
                pixels[..., channel] += 150
                Path("photos", split, name).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(Path("photos", split, name, f"{number}.png"))
    return "photos"


def write_parquet(names, counts):
    write_photos(names, counts)
    Path("table").mkdir()
    for split in ("train", "test"):
        paths = sorted(Path("photos", split).rglob("*.png"))
        rows = [{"image": path.read_bytes(), "target": path.parent.name} for path in paths]
        pd.DataFrame(rows).to_parquet(f"table/{split}.parquet")
    return "table"


def write_model(scale=20.0, bias=(0, 0, 0)):
    """Its class c is channel c."""
    network = keras.Sequential(
        [keras.Input(SHAPE), layers.GlobalAveragePooling2D(), layers.Dense(3, "softmax")]
    )
    network.set_weights([scale * np.eye(3), np.array(bias)])
    network.save("team.keras")


def results_of(verb, dataset, **options):
    """The verb's results on test images, with next to no training."""
    settings = {"defense": "linf", "network": None, "init_from": "team.keras", "epochs": 1}
    settings |= {"learning_rate": 1e-9, "batch_size": 16, "validation_examples": 12}
    settings |= {"threat": THREAT, "random_crop": False, "pgd_steps": 1, "max_clean_drop": 1}
    config = support.train_config(dataset, **settings, **options)
    if verb == "tune":
        search = cr.TuneConfig("grid", 1, "linf", 1, 1, num_examples=12, effort=0.01)
        return cr.tune(config, search, "search").results
    if verb == "study":
        grid = cr.StudyConfig(("linf:1",), num_examples=12, stability_examples=0, attacks=["none"])
        cr.run_study(config, grid, "study")
        return cr.Results.load("study/linf-beta1-seed0")
    model, flags = "team.keras", config.model_config
    given = {name: options[name] for name in ("class_names", "class_order") if name in options}
    if verb == "train":
        cr.train(config, "run")
        model, given = shutil.copy("run/drop_in.keras", "deployed.keras"), {}
    jobs = {"dataset": dataset}, vars(THREAT), cr.AttackConfig(["none"]), flags
    return cr.evaluate_dataset(model, *jobs, num_examples=12, **given)


MISFITS = {
    "sorted as text": (["0", "180", "90"], (40, 40, 40), {}, "--class_order=text"),
    "swapped": (["ok", "dent", "scratch"], (40, 40, 40), {}, "permuted.*ok,dent,scratch"),
    "missing": (["a", "b", "c"], (40, 0, 40), {}, r"2 classes \(a, c\), but the model has 3"),
    "rare class at another scale": (
        ["a", "b", "c"],
        (100, 4, 4),
        {"scale": 0.1, "bias": (2, 0, 0)},
        "--input_range=255",
    ),
    "constant": (["a", "b", "c"], (40, 4, 4), {"scale": 0, "bias": (2, 0, 0)}, "one answer"),
}


@pytest.mark.parametrize("write", [write_photos, write_parquet])
@pytest.mark.parametrize("case", MISFITS)
def test_every_verb_stops_at_a_misfit_before_it_writes_anything(case, write):
    names, counts, weights, message = MISFITS[case]
    dataset, _ = write(names, counts), write_model(**weights)
    for verb in VERBS:
        with pytest.raises(cr.UserError, match=message):
            results_of(verb, dataset)
    assert not list(Path().rglob("*.json"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "names", "counts", "options"),
    [
        (write_photos, ["0", "180", "90"], (20, 20, 20), {"class_order": "text"}),
        (write_parquet, ["ok", "dent", "x"], (30, 0, 30), {"class_names": ["OK", "Dent", "X"]}),
    ],
)
def test_once_told_every_verb_is_right_on_the_same_examples(write, names, counts, options):
    dataset, _ = write(names, counts), write_model()
    found = [results_of(verb, dataset, **options) for verb in VERBS]
    assert [each.accuracy["clean"] for each in found] == [1.0] * 4
    assert len({each.fingerprints["examples_fingerprint"] for each in found}) == 1
    assert np.bincount(found[0].verdicts["label"]).tolist() == [n // 5 for n in counts]


@pytest.mark.slow
def test_no_verb_measures_a_model_on_the_images_that_trained_it():
    dataset, _ = write_photos("abc", (20, 20, 20), [""]), write_model()
    held_out = cr.data.open_source(cr.DataConfig(dataset)).first("validation", None, 12)[0]
    for verb in VERBS[1:]:
        found = results_of(verb, dataset)
        source = cr.data.open_source(cr.DataConfig(dataset))
        origin = found.settings["data"]
        images = source.chosen(origin["split"], np.array(origin["indices"]), 12)[0]
        assert all((image == held_out).all(axis=(1, 2, 3)).any() for image in images)
    shutil.copytree("photos", "moved")
    Image.new("RGB", SHAPE[1::-1], (200, 0, 0)).save("moved/a/new.png")
    job = {"dataset": "moved"}, vars(THREAT), cr.AttackConfig(["none"])
    assert cr.evaluate_dataset("deployed.keras", *job).num_examples == 13
    picked = cr.evaluate("run", *source.first("test", None), THREAT, ["none"])
    assert "48 of these examples trained the model" in str(
        verdict := cr.check(picked, {"clean": 0})
    )
    assert not verdict


def test_a_stated_order_that_is_wrong_is_said_to_be_so_and_never_trained_on():
    dataset, _ = write_photos("abc"), write_model()
    job = {"dataset": dataset}, vars(THREAT), cr.AttackConfig(["none"])
    found = cr.evaluate_dataset("team.keras", *job, class_names=list("bca"))
    assert found.accuracy["clean"] == 0
    assert [finding.kind for finding in found.findings if finding.severity != "note"] == [
        "permuted_classes"
    ]
    with pytest.raises(cr.UserError, match="seems to be a,b,c.*undo what it has learnt"):
        results_of("train", dataset, class_names=list("bca"))


def test_a_constant_answer_passes_no_gate_once_its_scale_is_stated():
    dataset, _ = write_photos("abc", (100, 2, 2), ["test"]), write_model(0, (2, 0, 0))
    job = {"dataset": dataset}, vars(THREAT), cr.AttackConfig(["none"]), cr.ModelConfig(1)
    found = cr.evaluate_dataset("team.keras", *job)
    assert found.accuracy["clean"] == 100 / 104
    assert not cr.check(found, {"clean": 0.9})


def test_a_study_runs_standard_unless_told_otherwise():
    assert "standard" in cr.StudyConfig().attack_config().attacks
    assert dataclasses.replace(cr.StudyConfig(), attacks=["pgd"]).attack_config().attacks == (
        "pgd",
    )
