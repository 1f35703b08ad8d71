"""What comes from outside the package counts only once it is checked."""

import numpy as np
import pytest
import tensorflow as tf

import tf_crobust as cr
from tests import support
from tests.support import THREAT, digit_logits, evaluate


class OneStep(cr.Attack):
    threat = "linf"

    def __init__(self, share=1.0):
        self.share = share

    def run(self, model, images, labels, threat):
        with tf.GradientTape() as tape:
            tape.watch(images)
            loss = cr.losses.margin(model(images), labels)
        moved = images + self.share * threat.epsilon * tf.sign(tape.gradient(loss, images))
        return tf.zeros([len(images), 3]), tf.clip_by_value(moved, 0, 1)


def one_step_by_hand():
    images, labels = support.digits()
    points = OneStep().run(digit_logits, tf.constant(images / 255, tf.float32), labels, THREAT)[1]
    wrong = [digit_logits(np.asarray(x)).argmax(1) != labels for x in (images / 255, points)]
    return points.numpy(), ~wrong[0] & ~wrong[1]


def test_its_breaks_are_stored_counted_and_verified_without_its_code(tmp_path):
    found = evaluate(attacks=[f"{__name__}:OneStep", cr.attacks.PGD(3), "pgd"], output_dir=tmp_path)
    np.testing.assert_array_equal(found.verdicts["one_step"], one_step_by_hand()[1])
    assert list(found.accuracy) == ["clean", "pgd", "one_step", "pgd_2"]
    assert found.robust_accuracy["linf"] <= found.accuracy["one_step"] < found.accuracy["clean"]
    [stage] = [stage for stage in found.stages if stage["name"] == "one_step"]
    assert stage["gradient"] == stage["attacked"]
    assert __name__ not in (tmp_path / "results.json").read_text()
    assert cr.verify(tmp_path, digit_logits, *support.digits())
    assert "one_step" in cr.compare([tmp_path])
    with pytest.raises(cr.UserError, match="its share is 1.0, not 0.5"):
        evaluate(attacks=[OneStep(0.5), cr.attacks.PGD(3), "pgd"], output_dir=tmp_path)


@pytest.mark.parametrize(
    "cheat",
    [
        lambda images, moved: (np.zeros((len(images), 3)), 1 - images),
        lambda images, moved: (np.zeros((len(images), 3)), images * np.nan),
        lambda images, moved: (moved, cr.warp.warp(images, moved)),
    ],
)
def test_a_try_outside_the_threat_does_not_count(cheat):
    class Cheat(cr.Attack):
        def run(self, model, images, labels, threat):
            return cheat(images, np.tile(np.float32([90, 0, 0]), (len(images), 1)))

    found = evaluate(attacks=[Cheat()])
    assert found.accuracy["cheat"] is found.robust_accuracy["composition"] is None
    assert found.withheld["cheat"]["broke"] == 0
    assert "lie outside its threat" in found.warnings[0]


def test_a_threat_keeps_its_figure_if_another_attack_has_searched_it():
    found = evaluate(attacks=[OneStep(2), "pgd"])
    assert found.accuracy["one_step"] is None
    assert found.robust_accuracy["linf"] == found.accuracy["pgd"]
    assert cr.verify(found, digit_logits, *support.digits())


def test_a_stopped_attack_resumes_after_its_finished_batches(tmp_path):
    calls = []

    class Stopping(OneStep):
        def run(self, *batch):
            calls.append(1)
            if len(calls) == 3:
                raise KeyboardInterrupt
            return super().run(*batch)

    options = {"attacks": [Stopping()], "batch_size": 8, "output_dir": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        evaluate(**options)
    found = evaluate(**options)
    assert len(calls) == 1 + np.ceil(found.verdicts["clean"].sum() / 8)
    np.testing.assert_array_equal(found.verdicts["stopping"], one_step_by_hand()[1])


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"name": "../clean"}, "cannot be named"),
        ({"name": "robust_linf"}, "cannot be named"),
        ({"threat": "blur"}, "must be one of"),
        ({"run": lambda self, model, images, *_: images}, "must return transforms"),
    ],
)
def test_a_mistake_in_an_attack_is_named(attributes, message):
    with pytest.raises(cr.UserError, match=message):
        evaluate(attacks=[type("Mine", (OneStep,), attributes)()])


def test_one_of_ours_can_be_called_like_any_other():
    images, labels = support.digits()
    model = cr.models.Model(digit_logits, digit_logits, 10)
    _, points = cr.attacks.PGD().run(model, tf.constant(images / 255, tf.float32), labels, THREAT)
    right = digit_logits(points.numpy()).argmax(axis=1) == labels
    np.testing.assert_array_equal(right, evaluate().verdicts["pgd"])


def test_another_tools_images_are_checked_and_counted(tmp_path):
    points, standing = one_step_by_hand()
    np.savez(tmp_path / "theirs.npz", x_adv=points)
    found = evaluate(attacks=[cr.attacks.Given.from_file(tmp_path / "theirs.npz")])
    np.testing.assert_array_equal(found.verdicts["given"], standing)
    assert cr.verify(found, digit_logits, *support.digits())
    with pytest.raises(cr.UserError, match="one adversarial image for each"):
        evaluate(attacks=[cr.attacks.Given(points[:5])])


def test_a_second_attack_of_one_name_runs_too():
    points, standing = one_step_by_hand()
    found = evaluate(attacks=[cr.attacks.Given(each) for each in (support.digits()[0], points)])
    np.testing.assert_array_equal(found.verdicts["given"], found.verdicts["clean"])
    np.testing.assert_array_equal(found.verdicts["given_2"], standing)
    np.testing.assert_array_equal(found.verdicts["robust_linf"], standing)


def test_one_unsearched_example_in_hundreds_is_not_counted_as_robust():
    images = np.float32(support.digits("train", 300)[0] / 255)
    answers, tries = digit_logits(images).argmax(axis=1), images.copy()
    tries[7] = 1 - tries[7]
    found = cr.evaluate(digit_logits, images, answers, THREAT, [cr.attacks.Given(tries)])
    assert found.robust_accuracy["linf"] is None
    assert found.withheld["given"]["unsearched"] == 1


def test_witnesses_on_pixel_levels_survive_a_png():
    found, labels = (
        evaluate(attacks=["pgd", "pgd_comp_rt", "rt"], pixel_levels=256),
        support.digits()[1],
    )
    for name, witnesses in found.witnesses.items():
        saved = np.round(255 * witnesses.image) / np.float32(255)
        assert len(saved)
        assert (digit_logits(saved).argmax(axis=1) != labels[witnesses.example]).all()
        assert name != "pgd" or np.array_equal(saved, witnesses.image)
    assert cr.verify(found, digit_logits, *support.digits())
