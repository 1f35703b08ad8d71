"""Zoom, shear, contrast, brightness and users' own transforms, against SciPy and closed forms."""

import dataclasses
import itertools
import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import tf_crobust as cr
from tests import support
from tests.own_transforms import BoundedHaze, Haze, Occlusion
from tf_crobust import warp
from tf_crobust.evidence.reference import reference_warp
from tf_crobust.proofs.checker import pixels as checker_pixels
from tf_crobust.proofs.prover import pixels

SEVEN = {"max_zoom": 0.4, "max_shear": 0.3, "max_contrast": 0.5, "max_brightness": 0.2}
EIGHT = cr.ThreatModel(0, 90, 2, 0.3, **SEVEN, transforms=[BoundedHaze()])
CAMERA = cr.ThreatModel(0.01, 6, 0.3, max_zoom=0.08, max_contrast=0.2, max_brightness=0.03)
HAZY = cr.ThreatModel(0.01, 4, 0, max_zoom=0.05, transforms=[BoundedHaze()])


def by_scipy(image, row, fill):
    """By `affine_transform`, in rows and columns, from the definitions."""
    theta, dx, dy, zoom, shear, contrast, brightness, haze = np.float64(row)
    cos, sin = np.cos(np.radians(theta)), np.sin(np.radians(theta))
    back = np.array([[1, 0], [shear, 1]]) @ np.array([[cos, sin], [-sin, cos]]) / (1 + zoom)
    centre = (np.array(image.shape[:2]) - 1) / 2
    planes = [
        ndimage.affine_transform(
            plane, back, centre - back @ (centre + [dy, dx]), None, float, 1, "grid-constant", fill
        )
        for plane in np.moveaxis(image, 2, 0)
    ]
    exposed = ((1 + contrast) * np.stack(planes, 2) + brightness).clip(0, 1)
    return exposed + haze * (1 - exposed)


@given(st.integers(0, 10**6))
def test_all_three_warps_agree_with_scipy(seed):
    rng = np.random.default_rng(seed)
    image = rng.random((7, 12, 3), np.float32)
    row = np.float32(EIGHT.space.at(rng.uniform(-1, 1, 8)))
    on_host = warp.warp_on_host(tf.constant(image[None]), row[None, None], 0.3, EIGHT.families)
    ours = warp.transformed(image[None], row[None], EIGHT)[0], on_host[0, 0]
    for warped in (*ours, reference_warp(image, row, EIGHT)):
        np.testing.assert_allclose(warped, by_scipy(image, row, 0.3), atol=2e-5)


def test_a_zoom_grows_the_picture_and_a_shear_moves_its_top_right():
    image = np.zeros((1, 9, 9, 1), np.float32)
    image[0, 2, 6] = 1
    threat = cr.ThreatModel(0, max_zoom=0.5, max_shear=0.5)
    for row, place in (([0, 0, 0, 0.5, 0], (1, 7)), ([0, 0, 0, 0, 0.5], (2, 7))):
        assert warp.transformed(image, [row], threat).numpy()[0, *place, 0] == pytest.approx(1)


@given(st.integers(0, 10**6), st.sampled_from([0, 0.002, 0.02, 0.2]))
def test_pixel_ranges_hold_every_transform_in_their_cell(seed, size):
    rng, space = np.random.default_rng(seed), EIGHT.space
    image = np.float32(rng.random((7, 12, 3)).round(seed % 2 * 3))
    centre, radii = space.at(rng.uniform(-0.8, 0.8, 8)), size * rng.random(8) * space.radius
    radii *= rng.random(8) < 0.6
    rows = centre + radii * rng.uniform(-3, 3, (24, 8)).clip(-1, 1)
    warped = [by_scipy(image, row, 0.3) for row in rows]
    warped += list(warp.transformed(image[None].repeat(24, 0), rows, EIGHT))
    cell = np.float32([centre]), np.float32([radii])
    ours = np.array(pixels.pixel_ranges(image[None], *cell, 0.3, 4, space.families))[:, 0]
    checked = checker_pixels.cell_bounds(image, *np.float64(cell), 0.3, space)[0][:, 0]
    for low, high in (ours, checked):
        assert (low - 5e-7 <= np.min(warped, axis=0)).all()
        assert (np.max(warped, axis=0) <= high + 5e-7).all()
    # The checker must confirm whatever the prover proves.
    assert (ours[0] <= checked[0] + 5e-7).all()
    assert (checked[1] <= ours[1] + 5e-7).all()
    if pixels.window_for(radii, image.shape, space) <= 4:
        np.testing.assert_allclose(ours, checked, atol=3e-4)


def test_a_threat_without_the_new_limits_has_no_trace_of_them():
    threat = cr.ThreatModel(0.3, max_zoom=0, transforms=[])
    assert threat == cr.ThreatModel(0.3)
    assert str(threat) == "ε = 0.3, ±30°, ±3 px, fill 0"
    assert list(threat.record()) == ["epsilon", "max_rotation", "max_translation", "fill", "norm"]
    assert threat.grid().shape == (300, 3)


def test_exposure_and_noise_on_a_linear_model_meet_their_closed_form():
    rng = np.random.default_rng(0)
    images, weights = rng.uniform(0.3, 0.7, (80, 4, 4, 1)), rng.normal(size=16)
    offset = np.median(images.reshape(80, 16) @ weights) - 0.4
    scores = images.reshape(80, 16) @ weights
    labels = (scores > offset).astype(int)
    threat = cr.ThreatModel(0.01, 0, 0, max_contrast=0.05, max_brightness=0.01)
    reach = 0.05 * abs(scores) + 0.01 * abs(weights.sum())
    network = keras.Sequential(
        [keras.Input((4, 4, 1)), keras.layers.Flatten(), keras.layers.Dense(2)]
    )
    network.set_weights([np.c_[0 * weights, weights], np.array([offset, 0])])
    found = cr.evaluate(network, np.float32(images), labels, threat, effort=0.2, certify=True)
    for name, noise in (("rt", 0), ("composition", 0.01 * abs(weights).sum())):
        due = abs(scores - offset) > reach + noise
        assert 0.1 < due.mean() < 0.9
        np.testing.assert_array_equal(found.verdicts[f"robust_{name}"], due)
        np.testing.assert_array_equal(found.verdicts[f"certified_{name}"], due)


@pytest.mark.parametrize("convert", [tf.identity, np.asarray])
def test_the_search_of_six_parameters_breaks_all_that_brute_force_does(convert):
    def model(images):
        return support.digit_logits(convert(images))

    images, labels = support.digits()
    found = support.evaluate(model, ["standard"], CAMERA, threats=["rt"], effort=1)
    rows = np.float32([*itertools.product(*np.linspace(-1, 1, 4) * CAMERA.space.high[:, None])])
    stands = [
        (support.digit_logits(warped.numpy()).argmax(1) == label).all()
        for image, label in zip(np.float32(images / 255), labels, strict=True)
        for warped in warp.warp_many(image[None], rows[None], 0, CAMERA.families)
    ]
    assert 0.2 < np.mean(stands) < found.accuracy["clean"]
    assert (found.verdicts["robust_rt"] <= stands).all()


def test_answers_alone_give_no_figure_for_many_parameters():
    def answers(images):
        return tf.one_hot(tf.argmax(support.digit_logits(images), 1), 10)

    found = support.evaluate(answers, ["standard"], dataclasses.replace(CAMERA, epsilon=0))
    assert list(found.searched) == ["linf"]
    assert "too many to scan" in found.withheld["robust_rt"]["cause"]


@pytest.fixture(scope="module")
def hazy_folder(tmp_path_factory):
    folder, (images, labels) = tmp_path_factory.mktemp("hazy"), support.digits(count=12)
    options = {"certify": True, "cells": 20_000, "curves": ["zoom", "haze"], "effort": 0.05}
    attacks = ["standard", "joint", "pgd_comp_rt"]
    with support.unoptimised():
        network = support.digit_network()
        cr.evaluate(network, images, labels, HAZY, attacks, output_dir=folder, **options)
    return folder


def verified(folder, *transforms):
    return cr.verify(folder, support.digit_network(), *support.digits(count=12), None, transforms)


def test_an_own_transform_is_attacked_proved_and_verified(hazy_folder):
    found = cr.Results.load(hazy_folder)
    assert found.threat == HAZY
    assert 0 < found.certified["rt"] <= found.searched["rt"] < found.accuracy["clean"]
    assert found.curves["haze"]["budget"] == pytest.approx(np.linspace(0, 0.4, 51))
    assert found.curves["haze"]["accuracy"][0] > found.curves["haze"]["accuracy"][-1]
    least = found.witnesses["smallest_haze"]
    assert (least.transform[:, 4] <= found.details["smallest_haze"][least.example] + 1e-6).all()
    assert any(6 in attempt.tree for attempt in found.proofs.attempts["rt"]), "It halves the haze."
    checked = verified(hazy_folder, BoundedHaze())
    assert checked
    assert checked.proofs
    assert "haze from 0 to 0.4" in found._repr_html_()


def test_the_leaves_of_a_proof_hold_each_transform_once(hazy_folder):
    tree = max((a.tree for a in cr.Results.load(hazy_folder).proofs.attempts["rt"]), key=len)
    points = np.random.default_rng(0).uniform(
        [-4, 0, 0, -0.05, 0], [4, 0, 0, 0.05, 0.4], (300, 1, 5)
    )
    leaves = support.leaves_of(tree, HAZY.space.ends)
    holders = sum((abs(points - at) <= radii).all(axis=2).sum(axis=1) for at, radii, *_ in leaves)
    assert (holders == 1).all()


def test_verify_runs_no_code_that_the_record_names(hazy_folder):
    with pytest.raises(cr.UserError, match="Name it again.*BoundedHaze"):
        verified(hazy_folder)
    with pytest.raises(cr.UserError, match="must be those that were evaluated"):
        verified(hazy_folder, Haze())


def test_verify_notices_a_widened_limit(hazy_folder):
    found = cr.Results.load(hazy_folder)
    settings = json.loads(json.dumps(found.settings))
    settings["threat"]["max_zoom"] = 0.5
    edited = dataclasses.replace(found, settings=settings)
    assert "are not those that were run" in verified(edited, BoundedHaze()).problems[0]


def test_a_folder_resumes_only_under_the_same_transform(hazy_folder):
    wider = type("BoundedHaze", (BoundedHaze,), {"limits": {"haze": (0, 0.5)}})
    threat = dataclasses.replace(HAZY, transforms=[wider])
    with pytest.raises(cr.UserError, match="transforms"):
        cr.evaluate(
            support.digit_network(), *support.digits(count=12), threat, output_dir=hazy_folder
        )


def test_a_transform_without_gradients_is_searched_as_well_as_by_brute_force():
    images, labels = support.digits()
    threat = cr.ThreatModel(0.01, 0, 0, transforms=[Occlusion])
    found = support.evaluate(attacks=["standard"], threat=threat)
    covered = [images / 255 * (np.arange(14) >= rows)[:, None, None] for rows in range(6)]
    stands = np.all([support.digit_logits(x).argmax(1) == labels for x in covered], axis=0)
    np.testing.assert_array_equal(found.verdicts["robust_rt"], stands)
    assert found.searched["composition"] <= stands.mean() < found.accuracy["clean"]


def faulty(**members):
    return type("Faulty", (BoundedHaze,), members)


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (Haze, "Haze has no ranges"),
        (faulty(ranges=lambda self, low, high, *_: (low, high)), "ranges do not hold"),
        (faulty(reference=lambda self, image, _: image), "reference and its apply"),
        (faulty(apply=lambda self, images, _: images / 2), "parameters are zero"),
        (faulty(apply=lambda self, images, _: images[:, 1:]), "images' shape"),
        (faulty(apply=lambda self, images, _: images.numpy()), "does not run in a tf.function"),
        (faulty(apply=lambda _, x, p: x + p[:, :, None, None] * tf.random.normal([])), "is random"),
        (faulty(limits={"haze": (0.1, 0.4)}), "with 0 between"),
        (faulty(limits={"zoom": (0, 0.4)}), "zoom is taken"),
        (faulty(limits={}), "needs limits"),
        ("haze", "must be a cr.Transform"),
    ],
)
def test_a_transform_that_breaks_a_rule_is_refused_by_name(transform, cause):
    with pytest.raises(cr.UserError, match=cause):
        cr.certify(
            support.digit_network(), *support.digits(), cr.ThreatModel(0, transforms=[transform])
        )


def test_noise_alone_is_proved_whatever_the_transforms():
    threat = cr.ThreatModel(0.01, transforms=[Haze()])
    assert (
        cr.certify(support.digit_network(), *support.digits(), threat, ["linf"])
        .proved["linf"]
        .any()
    )


@pytest.mark.parametrize("defense", [cr.TradesRT, cr.Joint])
def test_a_defence_takes_the_worst_of_its_candidates_in_every_parameter(defense):
    images, labels = support.digits()
    threat = cr.ThreatModel(0, 0, 0, max_brightness=0.2, transforms=[Occlusion()])
    batch = cr.defenses.Batch(tf.constant(images / 255, tf.float32), tf.constant(labels, tf.int32))
    batch = batch._replace(transforms=tf.constant([[[0] * 5, [0, 0, 0, 0.2, 0.4]]] * 40))
    due = (images / 255 + 0.2).clip(0, 1) * (np.arange(14) >= 5)[:, None, None]
    found = defense(support.digit_network(), threat).adversarial(batch, 0)
    is_due = np.isclose(found, due, atol=1e-5).all(axis=(1, 2, 3))
    if defense is cr.Joint:  # It also climbs from the first candidate, and may find a worse one.
        ours, least = (
            cr.losses.margin(support.digit_logits(np.float32(x)), labels) for x in (found, due)
        )
        assert np.mean(ours > least - 1e-4) == 1 > is_due.mean() > 0.5
    else:
        assert is_due.mean() > 0.8


def test_the_certified_defence_needs_ranges():
    images, labels = support.digits()
    model = cr.Certified(support.digit_network(), cr.ThreatModel(0.01, transforms=[Haze()]))
    model.compile("adam")
    with pytest.raises(cr.UserError, match="Haze has no ranges"):
        model.fit(np.float32(images / 255), labels, verbose=0)


@pytest.mark.slow
@pytest.mark.parametrize("defense", ["all", "certified"])
def test_a_run_remembers_its_transforms_and_asks_for_them_again(defense, tmp_path):
    support.save_digits(tmp_path / "digits.npz")
    changes = {"threat": HAZY, "defense": defense, "rt_candidates": "pipeline"}
    cr.train(support.train_config(tmp_path / "digits.npz", **changes), tmp_path / "run")
    options = {"config": cr.AttackConfig(["rt"]), "num_examples": 10}
    with pytest.raises(cr.UserError, match="Name it again"):
        cr.evaluate_dataset(tmp_path / "run", **options)
    budgets = {"transforms": ["tests.own_transforms:BoundedHaze"]}
    assert cr.evaluate_dataset(tmp_path / "run", budgets=budgets, **options).threat == HAZY


@pytest.mark.slow
def test_a_study_and_a_search_for_beta_run_under_an_own_transform(digits_npz, tmp_path):
    config = support.train_config(digits_npz, threat=HAZY, defense="rt", epochs=1)
    rows = {"defenses": ["rt:1"], "attacks": ["rt"], "num_examples": 8, "stability_examples": 2}
    cr.run_study(config, cr.StudyConfig(**rows), tmp_path / "study")
    table = pd.read_csv(tmp_path / "study" / "table.csv")
    assert table.max_zoom[0] == 0.05
    assert json.loads(table.transforms[0])[0]["limits"] == {"haze": [0, 0.4]}
    search = cr.TuneConfig("grid", 1, "rt", num_examples=8, effort=0.05)
    cr.tune(config, search, tmp_path / "search")
    assert cr.Results.load(tmp_path / "search" / "best" / "results").threat == HAZY
