import numpy as np
import pytest

import tf_crobust as cr
from tests import support
from tests.support import THREAT
from tf_crobust.config import ATTACK_THREATS


@pytest.fixture(scope="module")
def everything():
    return support.evaluate(attacks=[*ATTACK_THREATS, "standard"], curves=["epsilon", "rotation"])


def test_a_threats_verdict_is_what_its_witnesses_pixels_show(everything):
    verdicts, (images, labels) = everything.verdicts, support.digits()
    correct = support.digit_logits(images / 255).argmax(axis=1) == labels
    standing = {threat: correct.copy() for threat in everything.robust_accuracy}
    for found in everything.witnesses.values():
        for example, transform, image in zip(*found, strict=True):
            clean = images[example] / 255
            is_noise = np.abs(image - clean).max() <= THREAT.epsilon + 1e-6
            is_warp = np.abs(image - support.scipy_warp(clean, transform)).max() <= 1e-5
            standing["linf"][example] &= not is_noise
            standing["rt"][example] &= not is_warp
            standing["union"][example] &= not (is_noise or is_warp)
            standing["composition"][example] = False
    for threat, expected in standing.items():
        np.testing.assert_array_equal(verdicts[f"robust_{threat}"], expected, threat)
    parts = [support.evaluate(attacks=[name]).verdicts[name] for name in ("aaa", "rt")]
    np.testing.assert_array_equal(verdicts["aaa_union_rt"], parts[0] & parts[1])
    assert 0 < verdicts["robust_composition"].sum() < verdicts["robust_union"].sum()
    for attack, threat in ATTACK_THREATS.items():
        assert (verdicts[f"robust_{threat}"] <= verdicts[attack]).all(), attack
        assert (verdicts[attack] <= verdicts["clean"]).all(), attack


def test_every_break_has_a_witness_that_holds(everything):
    images, labels = support.digits()
    longer_square = support.evaluate(attacks=["square"], effort=0.4)
    for attack, threat in ATTACK_THREATS.items():
        results = longer_square if attack == "square" else everything
        found = results.witnesses[attack]
        broken = results.verdicts["clean"] & ~results.verdicts[attack]
        assert found.example.tolist() == np.flatnonzero(broken).tolist() != [], attack
        assert (support.digit_logits(found.image).argmax(axis=1) != labels[found.example]).all()
        assert (np.abs(found.transform) <= THREAT.space.high * (threat != "linf")).all()
        for example, transform, image in zip(*found, strict=True):
            noise_allowed = {"rt": False, "union": not transform.any()}.get(threat, True)
            noise = np.abs(image - support.scipy_warp(images[example] / 255, transform)).max()
            assert noise <= THREAT.epsilon * noise_allowed + 1e-5
            assert 0 <= image.min() <= image.max() <= 1


def test_curves_fall_from_clean_accuracy_to_the_verdict(everything):
    for curve, threat, full in [
        ("epsilon", "linf", 0.04),
        ("epsilon_composition", "composition", 0.04),
        ("rotation", "rt", 12),
    ]:
        points = everything.curves[curve]
        assert points["budget"] == pytest.approx(np.linspace(0, full, 51))
        assert points["accuracy"] == sorted(points["accuracy"], reverse=True)
        assert points["accuracy"][0] > points["accuracy"][-1] == everything.robust_accuracy[threat]
    assert everything.curves["epsilon"]["accuracy"][0] == everything.accuracy["clean"]


def test_the_stages_account_for_the_curves_work(everything):
    counted = sum(stage["gradient"] for stage in everything.stages)
    assert 0 <= everything.passes["gradient"] - counted <= 32  # The model's first examination.
    assert {"epsilon", "rotation"} <= {stage.get("curve") for stage in everything.stages}


def test_an_attack_gives_the_same_alone_and_at_another_batch_size(everything):
    alone = support.evaluate(attacks=["pgd_comp_rt", "aaa"], batch_size=7)
    for name in ("pgd_comp_rt", "aaa"):
        np.testing.assert_array_equal(alone.verdicts[name], everything.verdicts[name])


def test_more_attacks_never_raise_a_figure(everything):
    alone = support.evaluate(attacks=["standard"])
    assert list(alone.accuracy) == ["clean"]
    for threat in alone.robust_accuracy:
        assert (everything.verdicts[f"robust_{threat}"] <= alone.verdicts[f"robust_{threat}"]).all()
    [joint] = [stage for stage in alone.stages if stage["name"] == "joint_race"]
    assert joint["attacked"] <= alone.verdicts["robust_union"].sum() + 1


def test_a_union_costs_nothing_more_than_its_parts():
    parts = support.evaluate(attacks=["pgd", "rt"])
    union = support.evaluate(attacks=["pgd", "rt", "pgd_union_rt"])
    assert union.stages[-1]["name"] == parts.stages[-1]["name"]
    assert union.passes["gradient"] == parts.passes["gradient"]
    assert abs(union.passes["forward"] - parts.passes["forward"]) < 40  # The page's examples.


@pytest.mark.parametrize(
    ("options", "searched"),
    [
        ({"attacks": ["pgd"]}, ["linf"]),
        ({"attacks": ["pgd_comp_rt"]}, ["composition"]),
        ({"attacks": ["pgd_union_rt"]}, ["linf", "rt", "union"]),
        ({"attacks": ["standard"], "threats": ["union"]}, ["union"]),
        ({"attacks": ["standard"], "threats": ["rt", "composition"]}, ["rt", "composition"]),
    ],
)
def test_a_threat_that_was_not_searched_has_no_figure(options, searched):
    assert list(support.evaluate(**options).searched) == searched


def test_no_survivor_and_no_budget():
    images, labels = support.digits()
    wrong = support.digit_logits(images / 255).argmin(axis=1)
    none = cr.evaluate(support.digit_logits, images, wrong, THREAT, [*ATTACK_THREATS, "standard"])
    assert set(none.accuracy.values()) == set(none.robust_accuracy.values()) == {0}
    free = support.evaluate(attacks=["paper", "standard"], threat=cr.ThreatModel(0, 0, 0))
    assert {*free.accuracy.values(), *free.robust_accuracy.values()} == {free.accuracy["clean"]}


def test_the_details_are_what_the_model_says_of_each_witness(everything):
    table, (images, labels) = everything.to_dataframe(), support.digits()
    np.testing.assert_array_equal(
        table.clean_predicted, support.digit_logits(images / 255).argmax(1)
    )
    for threat in everything.searched:
        robust = table[f"robust_{threat}"]
        assert ((table[f"{threat}_margin"] < 0) == robust).all()
        assert ((table[f"{threat}_stage"] == "") == robust).all()
        assert ((table[f"{threat}_predicted"] == labels) == robust).all()
        assert (table[f"{threat}_margin"] >= table.clean_margin)[robust].all()
    found = everything.witnesses["pgd"]
    rows = (table.linf_stage[found.example] == "pgd").to_numpy()
    margins = cr.losses.margin(support.digit_logits(found.image), labels[found.example]).numpy()
    np.testing.assert_allclose(table.linf_margin[found.example][rows], margins[rows], atol=1e-4)


def test_results_show_themselves_in_python_and_save_their_page(everything, tmp_path):
    figure = f"{everything.robust_accuracy['composition']:.1%}"
    assert len(repr(everything)) < 125
    assert figure in repr(everything)
    assert figure in everything._repr_html_()
    assert "5% of their usual effort" in everything._repr_html_()
    widths = [bar.get_width() for bar in everything.plot().axes[0].patches]
    assert widths == [
        everything.accuracy["clean"],
        everything.random_accuracy,
        *everything.searched.values(),
    ]
    everything.save(tmp_path)
    assert "turns and shifts the image" in (tmp_path / "report.html").read_text(encoding="utf-8")
    np.testing.assert_equal(cr.Results.load(tmp_path).details, everything.details)
