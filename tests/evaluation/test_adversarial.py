"""`cr.attack`, and figures without labels."""

import json

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tf_crobust as cr
from tests import support
from tests.support import THREAT, digit_logits

IMAGES, LABELS = support.digits()


def margins(images, labels):
    return cr.losses.margin(np.float32(digit_logits(images)), labels).numpy()


@pytest.mark.parametrize("threat", ["linf", "rt", "composition"])
def test_every_image_gets_an_allowed_row_and_the_mask_says_which_are_wrong(threat):
    with support.unoptimised():
        found = cr.attack(digit_logits, IMAGES, LABELS, THREAT, threats=[threat], effort=0.05)
    clean, attacked = margins(IMAGES / 255, LABELS), margins(found.images, LABELS)
    np.testing.assert_array_equal(found.broken, attacked >= 0)
    assert 0 < found.broken.mean() == pytest.approx(1 - found.results.robust_accuracy[threat])
    assert (attacked > clean)[clean < 0].all()
    assert THREAT.space.contains(found.transforms).all()
    assert found.transforms.any() == (threat != "linf")
    moved = [support.scipy_warp(*pair) for pair in zip(IMAGES / 255, found.transforms, strict=True)]
    assert abs(found.images - moved).max() <= THREAT.epsilon * (threat != "rt") + 1e-5


def test_one_of_our_attacks_runs_on_a_keras_model_by_itself():
    transforms, images = cr.attacks.PGD().run(support.digit_network(), IMAGES, LABELS, THREAT)
    assert not np.any(transforms)
    np.testing.assert_array_equal(
        margins(images.numpy(), LABELS) < 0, support.evaluate().verdicts["pgd"]
    )


def test_without_labels_the_models_own_answers_stand_in():
    answers = digit_logits(IMAGES / 255).argmax(axis=1)
    expected = cr.evaluate(digit_logits, IMAGES, answers, THREAT, ["pgd"])
    for images in (IMAGES, tf.data.Dataset.from_tensor_slices(IMAGES).batch(7)):
        found = cr.attack(digit_logits, images, threat=THREAT, attacks=["pgd"])
        np.testing.assert_array_equal(found.labels, answers)
        np.testing.assert_array_equal(~found.broken, expected.verdicts["pgd"])


def test_a_plain_folder_gives_stability_and_never_an_accuracy(tmp_path):
    (tmp_path / "photos").mkdir()
    for number, image in enumerate(IMAGES):
        Image.fromarray(image[..., 0]).save(tmp_path / "photos" / f"{number:02}.png")
    data, config, folder = (
        {"dataset": tmp_path / "photos"},
        cr.AttackConfig(["pgd"]),
        tmp_path / "r",
    )
    found = cr.evaluate_dataset(digit_logits, data, vars(THREAT), config, output_dir=folder)
    record = json.loads((folder / "results.json").read_text(encoding="utf-8"))
    assert record["stability"]["linf"] == found.robust_accuracy["linf"] < 1
    assert not [name for name in record if "accuracy" in name]
    texts = (
        found.summary(),
        (folder / "report.html").read_text(encoding="utf-8"),
        cr.compare([folder]),
    )
    for text in texts:
        assert "Stability" in text
        assert "ccuracy" not in text.replace("and not accuracy", "").replace("not\naccuracy", "")
    assert cr.verify(folder, digit_logits)
    assert not cr.check(folder, {"clean": 0.5})
    assert "State its scale" in str(unscaled := cr.check(folder, {"stability_pgd": 0.01}))
    assert not unscaled
    stated = cr.evaluate(digit_logits, IMAGES, None, THREAT, ["pgd"], input_range=1)
    assert cr.check(stated, {"stability_pgd": 0.01})
    with pytest.raises(cr.UserError, match="has no labels"):
        cr.train(support.train_config(tmp_path / "photos"), tmp_path / "run")
