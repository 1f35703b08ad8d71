import dataclasses
import re

import pytest

import tf_crobust as cr
from tests import support
from tf_crobust import report
from tf_crobust.findings import Finding
from tf_crobust.report import summary, tables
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
    name, count, _, linf, _ = summary.by_class(found).frame.iloc[7]
    assert (name, count, linf) == ("7", 4, f"{sevens.mean():.1%}")


def test_the_page_is_self_contained_and_names_stay_text(found, tmp_path):
    named = dataclasses.replace(found, class_names=[f"<b id=x{n}>&$" for n in range(10)])
    report.write_page({"<i>mine</i>": named, "other": found}, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;b id=x3&gt;&amp;$" in page
    assert not re.search("<b id|<i>|<script|<link", page)
    sources = re.findall(r'src="(.{22})', page)
    assert len(sources) > 16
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
