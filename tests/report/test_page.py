import dataclasses
import re

import numpy as np
import pytest

import tf_crobust as cr
from tests import support
from tf_crobust import report
from tf_crobust.findings import Finding
from tf_crobust.report import gallery, headline, summary, tables, words
from tf_crobust.results import interval


@pytest.fixture(scope="module")
def found():
    return support.evaluate(attacks=["pgd", "pgd_comp_rt"])


def test_the_interval_is_wilsons():
    # Newcombe 1998, table II.
    assert interval(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_the_terminal_shows_figures_intervals_and_what_was_not_searched(found):
    text = report.as_text(dataclasses.replace(found, noticed=[Finding("test", "Mind this.")]))
    low, high = interval(found.accuracy["pgd"], 40)
    assert re.search(rf"pgd +{found.accuracy['pgd']:.2%} +{100 * low:.1f}–{100 * high:.1f}", text)
    assert re.search("RT +not searched", text)
    assert "Warning: Mind this." in text


def test_accuracy_by_class(found):
    sevens = found.verdicts["robust_linf"][found.verdicts["label"] == 7]
    name, count, linf = summary.by_class(found, ["robust_linf"], 10).frame.iloc[7]
    assert (name, count, linf) == ("7", 4, tables.Score(sevens.mean(), *interval(sevens.mean(), 4)))


def test_the_page_is_self_contained_and_names_stay_text(found, tmp_path):
    named = dataclasses.replace(found, class_names=[f"<b id=x{n}>&$" for n in range(10)])
    report.write_page({"<i>mine</i>": named, "other": found}, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;b id=x3&gt;&amp;$" in page
    assert not re.search("<b id|<i>|<script|<link", page)
    sources = re.findall(r'src="(.{22})', page)
    assert len(sources) == len(set(re.findall('src="(.*?)"', page))) == 12
    assert set(sources) == {"data:image/png;base64,"}
    assert tables.percent(found.accuracy["pgd_comp_rt"]) in page


def test_fresh_and_loaded_results_print_draw_and_save_themselves(found, tmp_path):
    found.save(tmp_path / "first", page=False)
    assert not (tmp_path / "first/report.html").exists()
    loaded = cr.Results.load(tmp_path / "first")
    assert loaded.summary() == found.summary()
    assert f"<b>{found.searched['linf']:.1%}</b> under attack" in loaded._repr_html_()
    assert loaded.plot().axes[0].patches[0].get_width() == found.accuracy["clean"]
    loaded.save(tmp_path / "second")
    assert (tmp_path / "second/report.html").exists()


def test_it_opens_with_how_often_by_chance_and_at_worst_and_from_what(found):
    by_chance, at_worst, cause = headline.sentences(found)
    assert f"wrong on {words.share(1 - found.random_accuracy)} of the images" in by_chance
    assert f"at least {words.share(1 - found.searched['composition'])} of" in at_worst
    assert cause.startswith("By itself, shift up to 0.5 px does most harm")
    settings = found.settings | {"errors": ["1:0"]}
    counted = dataclasses.replace(found, settings=settings, class_names=["ok", "defect"])
    assert "of the “defect” images for “ok”" in headline.sentences(counted)[0]
    unsearched = dataclasses.replace(found, robust_accuracy={"linf": None})
    assert "not known" in headline.sentences(unsearched)[1]


def test_a_share_reads_as_none_or_all_only_if_it_is():
    shares = 0, 0.0004, 0.05, 0.374, 0.9996, 1
    assert [*map(words.share, shares)] == ["0%", "0.04%", "5%", "37%", "99.96%", "100%"]


def test_a_figure_of_zero_says_what_curves_would_show(found):
    assert "--curves" not in found.summary()
    for threat, curve in (("linf", "epsilon,"), ("rt", "(rotation|translation),")):
        zero = dataclasses.replace(found, robust_accuracy={threat: 0.0})
        assert re.search(f"--curves={curve}", headline.curves_to_try(zero))


def test_limits_are_in_peoples_units_and_a_caption_names_what_mattered():
    threat = cr.ThreatModel(1 / 255, 5, 0, fill="reflect", max_blur=1, min_jpeg_quality=60)
    assert words.budgets(threat) == (
        "Noise up to 1 level in 255 (ε = 0.00392), rotation up to 5°, blur up to 1 px and JPEG "
        "down to 60, with the picture mirrored at its edges"
    )
    row, noise = np.float32([4, 0, 0, 0.5, 31]), np.full((2, 2, 1), 1 / 255)
    changes = gallery._changes(threat, row, noise, np.float32([0, 0, 1, 2]))
    assert list(changes.values()) == ["JPEG quality 70", "blur 0.5 px"]


@pytest.mark.parametrize(
    ("path", "is_ours", "name"),
    [
        ("/home/me/work/model.keras", False, "model.keras"),
        ("/home/me/work/saved_model/", False, "saved_model"),
        ("/srv/inspector/3", False, "inspector/3"),
        ("hf://timm/resnet18.a1_in1k", False, "resnet18.a1_in1k"),
        ("/home/me/runs/all/saved_model", True, "all"),
        ("../model.keras", True, "model.keras"),
    ],
)
def test_the_title_is_the_models_name_and_not_the_working_folders(found, path, is_ours, name):
    changes = {"settings": found.settings | {"model": path}, "training": is_ours and {"beta": 1}}
    assert dataclasses.replace(found, **changes).model_name == name
