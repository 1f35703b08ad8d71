import csv
import dataclasses
import re

import pytest

import tf_crobust as cr
from tests import support
from tf_crobust.findings import Finding
from tf_crobust.report import ranking
from tf_crobust.results import interval


@pytest.fixture(scope="module")
def found():
    return support.evaluate(attacks=["pgd", "rt"])


@pytest.fixture
def save(found, tmp_path):
    def save(name, pgd=0.5, settings=None, warnings=(), **training):
        dataclasses.replace(
            found,
            accuracy={**found.accuracy, "pgd": pgd},
            settings={**found.settings, **(settings or {})},
            noticed=[Finding("test", text) for text in warnings],
            training=training or None,
        ).save(tmp_path / "results" / name)

    return save


def compare(tmp_path):
    text = cr.compare([tmp_path / "results"], tmp_path / "out")
    written = {
        name: (tmp_path / "out" / name).read_text(encoding="utf-8")
        for name in ("table.csv", "table.md", "table.tex", "report.html")
    }
    return text, list(csv.DictReader(written["table.csv"].splitlines())), written


def test_seeds_are_pooled_and_the_best_is_marked_in_every_format(save, tmp_path):
    save("a", 0.25, defense="all", beta=6.0, seed=0, seconds=100.0)
    save("b/results", 0.75, defense="all", beta=6.0, seed=1, seconds=140.0)
    save("c", 0.4, defense="linf", beta=1.0, seed=0, seconds=30.0)
    text, (linf, pooled), written = compare(tmp_path)
    assert (pooled["pgd"], pooled["seeds"], pooled["training_seconds"]) == ("0.5", "2", "120.0")
    assert float(pooled["pgd_low"]) == pytest.approx(interval(0.25, 40)[0], abs=1e-6)
    assert float(pooled["pgd_high"]) == pytest.approx(interval(0.75, 40)[1], abs=1e-6)
    assert float(pooled["pgd_spread"]) == pytest.approx(0.5 / 2**0.5, abs=1e-6)
    assert linf["pgd_spread"] == ""
    assert "pgd" in pooled["best_in"].split()
    assert "pgd" not in linf["best_in"].split()
    assert re.search(r"TRADES All \(2 seeds\) +6 .* 50\.0±35\.4\* .* 2\.0 min", text)
    assert "| **50.0±35.4** <sub>14.2–85.8</sub> |" in written["table.md"]
    assert r"\scored{\textbf{50.0$\pm$35.4}}{14.2--85.8}" in written["table.tex"]
    assert written["table.tex"].isascii()
    assert 'class="best">50.0±35.4<small>14.2–85.8' in written["report.html"]


def test_other_threats_and_examples_are_ranked_apart(save, found, tmp_path):
    save("a", 0.5)
    save("b", 0.9, settings={"threat": {**found.settings["threat"], "epsilon": 0.01}})
    support.evaluate(attacks=["pgd"], output_dir=tmp_path / "results/c")
    images, labels = support.digits(count=30)
    options = {"output_dir": tmp_path / "results/d"}
    cr.evaluate(support.digit_logits, images, labels, support.THREAT, ["pgd"], **options)
    text, rows, written = compare(tmp_path)
    assert text.count("examples (") == 3
    for name in ("table.md", "table.tex", "report.html"):
        assert ranking.UNLIKE_GROUPS in written[name]
        assert ranking.UNLIKE_ATTACKS in written[name]
    assert [row["best_in"] for row in rows] == [""] * 4


def test_runs_that_differ_in_more_than_the_seed_keep_their_own_lines(save, tmp_path):
    save("short", defense="all", beta=6.0, seed=0, epochs=1)
    save("long", defense="all", beta=6.0, seed=1, epochs=9)
    assert {row["model"] for row in compare(tmp_path)[1]} == {
        "TRADES All (short)",
        "TRADES All (long)",
    }


def test_names_stay_text_and_the_page_needs_nothing_else(save, tmp_path):
    save("=1+<b>|_$x^", warnings=["Mind <i>this."])
    save("$\\x$", defense="rt", beta=1.0, seed=0)
    save("twin", defense="rt", beta=1.0, seed=0)
    _, rows, written = compare(tmp_path)
    assert rows[-1]["model"] == "'=1+<b>|_$x^"
    assert r"| =1+\<b\>\|\_\$x^ |" in written["table.md"]
    assert r"=1+\textless{}b\textgreater{}\textbar{}\_\$x\textasciicircum{}" in written["table.tex"]
    assert "Mind &lt;i&gt;this." in written["report.html"]
    assert not re.search('<b>|<i>|<script|<link|src="(?!data:)', written["report.html"])


def test_it_replaces_its_own_report_and_nothing_else(save, tmp_path):
    save("a")
    assert compare(tmp_path) == compare(tmp_path)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/table.tex").write_text("mine")
    for taken in ("mine", "results/a"):
        with pytest.raises(cr.UserError, match="already holds"):
            cr.compare([tmp_path / "results"], tmp_path / taken)
    with pytest.raises(cr.UserError, match="holds no finished evaluation"):
        cr.compare([tmp_path / "mine"], tmp_path / "new")
    assert (tmp_path / "mine/table.tex").read_text() == "mine"
    assert not (tmp_path / "new").exists()
