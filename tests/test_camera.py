"""What a camera does, and the mirrored fills, against SciPy, Pillow and closed forms."""

import dataclasses
import io
import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

import tf_crobust as cr
from pipelines import program, shared_flags
from tests import support
from tests.own_transforms import BoundedHaze
from tf_crobust import warp
from tf_crobust.evidence.reference import reference_warp
from tf_crobust.proofs.checker import pixels as checker_pixels
from tf_crobust.proofs.prover import pixels
from tf_crobust.threat import fill as fills
from tf_crobust.threat import resolve_threat

FILLS = st.sampled_from(["reflect", "edge", 0.3])
SEEDS = st.integers(0, 10**6)
COLOUR = {"max_white_balance": 0.5, "max_saturation": 1, "max_hue": 180}
SMOOTH = cr.ThreatModel(
    0,
    90,
    9,
    "reflect",
    "linf",
    0.3,
    0.2,
    0.5,
    0.2,
    max_cover=0.6,
    max_blur=1.2,
    max_gamma=1,
    **COLOUR,
)
WHOLE = dataclasses.replace(SMOOTH, min_jpeg_quality=5)


def alone(image, row, **limit):
    threat = cr.ThreatModel(0, 0, 0, **limit)
    return warp.transformed(image[None], [[0, 0, 0, *row]], threat).numpy()[0]


def by_pillow(levels, quality):
    file = io.BytesIO()
    Image.fromarray(levels.squeeze()).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file)).reshape(levels.shape) / 255


def test_each_family_meets_its_definition():
    levels = np.random.default_rng(0).integers(70, 180, (10, 19, 3), np.uint8)
    image = np.float32(levels / 255)
    covered = image.copy()
    covered[6:, :4] = 0.5
    luma, i, q = np.moveaxis(tf.image.rgb_to_yiq(image), 2, 0)
    for found, due in (
        (alone(image, [0.4, -1, 1], max_cover=0.5), covered),
        (alone(image, [3], max_blur=3), ndimage.gaussian_filter(image, [3, 3, 0], mode="reflect")),
        (alone(image, [0.1, -0.2], max_white_balance=0.2), image * [1.1, 1, 0.8]),
        (alone(image, [-1], max_saturation=1), np.dstack([luma] * 3)),
        (alone(image, [90], max_hue=90), tf.image.yiq_to_rgb(np.dstack([luma, -q, i]))),
        (alone(image, [-1], max_gamma=1), np.sqrt(image)),
        (alone(image, [0], min_jpeg_quality=60), image),
        (alone(image, [0.01], min_jpeg_quality=60), by_pillow(levels, 100)),
        (alone(image, [41], min_jpeg_quality=60), by_pillow(levels, 60)),
        (alone(image[..., :1], [100], min_jpeg_quality=1), by_pillow(levels[..., :1], 1)),
    ):
        np.testing.assert_allclose(found, due, atol=1e-4)


@given(SEEDS, FILLS)
def test_all_families_together_agree_with_their_second_reading(seed, fill):
    rng, threat = np.random.default_rng(seed), dataclasses.replace(WHOLE, fill=fill)
    image = np.float32(rng.integers(0, 2 + seed % 2 * 254, (*rng.integers(1, 20, 2), 3)))
    image /= max(1, image.max())
    rows = threat.space.clip(threat.space.at(rng.uniform(-1.2, 1.2, (3, 17))))
    rows[1, :-1], rows[2] = [0, 0.5, 0.5, *[0] * 13], 0
    for row, warped in zip(rows, warp.transformed([image] * 3, rows, threat), strict=True):
        np.testing.assert_allclose(warped, reference_warp(image, row, threat), atol=2e-7)
    np.testing.assert_allclose(warped, image, atol=1e-7)


@given(SEEDS, st.sampled_from([("reflect", "symmetric"), ("edge", "edge")]))
def test_a_fill_is_that_of_numpy_in_every_warp_and_in_the_crop(seed, names):
    (fill, mode), rng = names, np.random.default_rng(seed)
    image, row = rng.random((*rng.integers(1, 9, 2), 2), np.float32), rng.uniform(-20, 20, 3)
    wide = np.pad(image, [(40, 40), (40, 40), (0, 0)], mode)
    np.testing.assert_array_equal(fills.padded(tf.constant(image[None]), 40, fill)[0], wide)
    on_host = warp.warp_on_host(tf.constant(image[None]), np.float32([[row]]), fill)[0]
    for warped in (warp.warp(image[None], [row], fill), on_host):
        np.testing.assert_allclose(
            warped[0], support.scipy_warp(wide, row)[40:-40, 40:-40], atol=3e-5
        )


@given(SEEDS, FILLS, st.sampled_from([0, 0.002, 0.03, 0.3]))
def test_pixel_ranges_hold_every_transform_in_their_cell(seed, fill, size):
    rng = np.random.default_rng(seed)
    threat = dataclasses.replace(SMOOTH, fill=fill)
    space, image = threat.space, np.float32(rng.random((5, 7, 3)).round(seed % 2 * 3))
    radii = size * rng.random(16) * space.radius * (rng.random(16) < 0.5)
    radii[space.is_geometric] /= 10
    cell = np.float32([space.at(rng.uniform(-0.7, 0.7, 16))]), np.float32([radii])
    rows = cell[0] + np.float64(cell[1]) * rng.uniform(-3, 3, (24, 16)).clip(-1, 1)
    warped = np.array([reference_warp(image, row, threat) for row in rows])
    with support.eagerly():
        ours = np.array(pixels.pixel_ranges(image[None], *cell, fill, 4, space.families))[:, 0]
    checked = checker_pixels.cell_bounds(image, *np.float64(cell), fill, space)[0][:, 0]
    # The checker must confirm whatever the prover proves.
    rising = [ours[0], checked[0], warped.min(axis=0), warped.max(axis=0), checked[1], ours[1]]
    assert np.diff(rising, axis=0).min() >= -1e-7
    assert (
        pixels.window_for(radii, image.shape, space, fill) > 4 or abs(ours - checked).mean() < 3e-3
    )
    assert size or np.ptp(checked, axis=0).mean() < 3e-3


@given(SEEDS)
def test_the_ranges_of_each_family_hold_over_wide_cells(seed):
    rng = np.random.default_rng(seed)
    low, high = np.sort(rng.uniform(-0.3, 1.3, (2, 1, 5, 7, 3)), axis=0).astype(np.float32)
    high = high if seed % 2 else low
    images = np.where(rng.random((40, 5, 7, 3)) < 0.5, low, high).astype(float)
    for family in SMOOTH.built_in[4:]:
        ends = np.transpose(family.ends(SMOOTH.limit(family)))
        cell = np.sort(rng.uniform(*ends, (2, 1, ends.shape[1])), axis=0).astype(np.float32)
        rows = cell[0] + (cell[1] - cell[0]) * rng.uniform(-0.5, 1.5, (40, ends.shape[1])).clip(
            0, 1
        )
        found = family.apply(tf.constant(images), tf.constant(rows))
        least, greatest = np.array(family.ranges(*map(tf.constant, (low, high, *cell))))
        assert ((least - 5e-6 <= found) & (found <= greatest + 5e-6)).numpy().all(), family.name


def test_random_draws_take_each_quality_as_often_and_keep_to_one_sided_limits():
    threat = cr.ThreatModel(0, max_blur=2, min_jpeg_quality=96)
    *_, blur, jpeg = warp.sample_transforms(threat, [1, 2], 5000, 1).numpy()[:, 0].T
    np.testing.assert_allclose(np.quantile(blur, [0, 0.5, 1]), [0, 1, 2], atol=0.05)
    np.testing.assert_allclose(np.bincount(np.ceil(jpeg).astype(int)), [0] + [1000] * 5, atol=90)


def test_limits_and_changes_are_told_in_peoples_units():
    threat = cr.ThreatModel(0, 5, 0, "edge", max_cover=0.2, max_blur=1, min_jpeg_quality=60)
    assert str(threat).endswith("cover up to 20%, blur up to 1 px, JPEG down to 60, fill edge")
    words = threat.in_words(np.array([-2, 0, 0, 0, 1, 1, 0.75, 20.5]))
    assert words == ["rotation -2°", "blur 0.75 px", "JPEG quality 80"]


def test_the_preset_follows_the_images_and_yields_to_any_flag():
    values = shared_flags.Flags()
    shared_flags.define_shared(values)
    program.parse(values, ["--preset=camera", "--max_hue=0", "--fill=edge", "--epsilon=2/255"])
    of_run = {"epsilon": 0.3, "max_shear": 0.1}
    large = resolve_threat(shared_flags.given_budgets(values), "mnist", of_run, (448, 600, 3))
    assert (large.max_blur, large.max_translation, large.min_jpeg_quality) == (2, 8, 60)
    assert (large.max_hue, large.max_shear, large.fill, large.epsilon) == (0, 0, "edge", 2 / 255)
    grey = cr.ThreatModel.preset("camera", (28, 28, 1))
    assert (grey.fill, grey.max_saturation, grey.min_jpeg_quality) == ("reflect", 0, 90)
    assert cr.ThreatModel(**grey.record()) == grey


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({"fill": "mirror"}, "fill must be one of reflect, edge"),
        ({"min_jpeg_quality": 0.6}, "whole number"),
        ({"max_hue": 5}, "max_hue needs images of 3 channels"),
        ({"min_jpeg_quality": 60}, "Nothing can be proved about JPEG"),
        ({"norm": "l2"}, "give --epsilon"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(limits, cause):
    with pytest.raises(cr.UserError, match=cause):  # noqa: PT012
        threat = cr.ThreatModel.preset("camera", support.SHAPE, **limits)
        cr.certify(support.digit_logits, *support.digits(), threat)


def test_an_own_parameter_keeps_the_name_of_a_family_that_the_threat_lacks():
    own = type("Blur", (BoundedHaze,), {"limits": {"blur": (0.0, 0.4)}})
    threat, image = cr.ThreatModel(0, 0, 0, transforms=[own]), np.eye(4)[..., None]
    row, due = np.array([0, 0, 0, 0.4]), 0.4 + 0.6 * image
    np.testing.assert_allclose(reference_warp(image, row, threat), due)
    ranges = checker_pixels.cell_bounds(image, row[None], 0 * row[None], 0.0, threat.space)[0]
    np.testing.assert_allclose(ranges, [[due]] * 2, atol=1e-4)
    assert threat.scaled("blur", 50).space.ends[:, 3:].tolist() == [[0], [0.2]]
    assert threat.budget_names.count("blur") == 1
    with pytest.raises(cr.UserError, match="blur is taken"):
        dataclasses.replace(threat, max_blur=1)


def test_a_step_with_jpeg_is_not_compiled_and_takes_the_worst_candidate(monkeypatch):
    monkeypatch.setattr("tf_crobust.runtime.hardware.wants_xla", lambda: True)
    images, labels = support.digits(count=8)
    smooth = cr.ThreatModel(0, 0, 0, "reflect", max_blur=0.5, max_gamma=0.1)
    assert cr.TradesRT(support.digit_network(), smooth).uses_xla
    threat = dataclasses.replace(smooth, min_jpeg_quality=5)
    model = cr.TradesRT(support.digit_network(), threat)
    model.compile("sgd", jit_compile=True)
    assert not model.jit_compile
    batch = cr.defenses.Batch(tf.constant(images / 255, tf.float32), tf.constant(labels, tf.int32))
    batch = batch._replace(transforms=tf.constant([[[0.0] * 6, [0] * 5 + [96]]] * 8))
    due = [by_pillow(image, 5) for image in images]
    np.testing.assert_allclose(model.adversarial(batch, 0), due, atol=1e-5)


def stands_under(changes, images, labels):
    answers = [support.digit_logits(changed).argmax(axis=1) for changed in changes]
    return (np.array([support.digit_logits(images).argmax(axis=1), *answers]) == labels).all(axis=0)


def test_every_quality_is_searched_and_its_curve_is_verified():
    levels, labels = support.digits()
    saved = [np.array([by_pillow(image, q) for image in levels]) for q in range(100, 2, -1)]
    threat = cr.ThreatModel(0, 0, 0, min_jpeg_quality=3)
    found = support.evaluate(attacks=["standard"], threat=threat, effort=1, curves=["jpeg"])
    stands = stands_under(saved, levels / 255, labels)
    assert 0 < stands.sum() < found.verdicts["clean"].sum()
    np.testing.assert_array_equal(found.verdicts["robust_rt"], stands)
    assert (
        found.curves["jpeg"]["accuracy"][25]
        == stands_under(saved[:49], levels / 255, labels).mean()
    )
    assert cr.verify(found, support.digit_logits, levels, labels)


def test_every_place_of_a_cover_is_searched_among_many_parameters():
    images, labels = support.digits()[0] / 255, support.digits()[1]

    def covered(x, y, gamma, offset):
        points = images.copy()
        points[:, y : y + 3, x : x + 3] = 0.5
        return (points + offset).clip(0, 1) ** 2**gamma

    places = itertools.product(range(12), range(12), (-0.1, 0.1), (-0.01, 0.01))
    stands = stands_under(itertools.starmap(covered, places), images, labels)
    threat = cr.ThreatModel(0, 0, 0, max_brightness=0.01, max_cover=3 / 14, max_gamma=0.1)
    found = support.evaluate(attacks=["standard"], threat=threat, threats=["rt"], effort=1)
    assert 0 < stands.sum() < found.verdicts["clean"].sum()
    assert (found.verdicts["robust_rt"] <= stands).all()
    assert cr.verify(found, support.digit_logits, *support.digits())


@pytest.mark.slow
def test_blur_and_gamma_with_a_mirrored_fill_are_proved_and_verified():
    examples, network = support.digits(count=4), support.digit_network()
    threat = cr.ThreatModel(0.005, 3, 0, "reflect", max_blur=0.5, max_gamma=0.2)
    with support.unoptimised():
        found = cr.evaluate(network, *examples, threat, ["rt"], certify=True, attack_proved=True)
    assert 0 < found.certified["composition"] <= found.certified["rt"] == found.accuracy["rt"]
    assert cr.verify(found, network, *examples).problems == []


def test_the_gradients_are_those_of_the_second_reading():
    rng, threat = np.random.default_rng(0), dataclasses.replace(SMOOTH, max_brightness=0)
    image, weights = rng.uniform(0.3, 0.6, (2, 3, 8, 3)).astype(np.float32)
    row = tf.constant(threat.space.at(rng.uniform(0.1, 0.3, 15)), tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(row)
        total = tf.reduce_sum(weights * warp.transformed(image[None], row[None], threat))
    steps = np.float64(row) + 1e-6 * np.array([np.eye(15), -np.eye(15)])
    up, down = ([np.sum(weights * reference_warp(image, r, threat)) for r in s] for s in steps)
    np.testing.assert_allclose(tape.gradient(total, row), np.subtract(up, down) / 2e-6, 1e-3, 1e-6)


def test_short_rounds_find_a_class_that_wins_only_in_a_corner():
    """One rival is always close. The other is far behind, unless every parameter is at a limit."""
    limits = {"max_contrast": 0.1, "max_brightness": 0.05, "max_white_balance": 0.1}
    threat = cr.ThreatModel(0, 0, 0, max_gamma=0.2, **limits)
    greys = np.float32([0.499, 0.501])
    images = greys[:, None, None, None] + np.zeros((128, 128, 3), np.float32)
    most = (0.5 * 1.1 * 1.1 + 0.05) ** 2**-0.2

    def model(batch):
        red_and_blue = tf.reduce_mean(batch[..., ::2], (1, 2, 3))
        return tf.stack(
            [0 * red_and_blue, red_and_blue / 1000 - 0.01, 50 * (red_and_blue - most)], 1
        )

    with support.unoptimised():
        found = cr.evaluate(
            model, images, [0, 0], threat, ["rt_refined"], input_range=1, effort=0.1
        )
    assert found.verdicts["rt_refined"].tolist() == [True, False]
