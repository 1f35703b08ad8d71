"""The code that the manual shows is run as it stands, and every public name is described."""

import ast
import logging
import re
import runpy
import shlex
import sys

import pytest

import tf_crobust as cr
from tests import support
from tests.support import ROOT
from tf_crobust.runtime import compat

# A later flag overrides an earlier one, so these cut a command short and change nothing else.
BRIEFLY = {
    "train": ["--epochs=1", "--train_examples=64", "--validation_examples=0"],
    "evaluate": ["--num_examples=8", "--effort=0.05"],
    "verify": [],
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


def run_commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("crobust")]
    assert commands
    for _, verb, *flags in commands:
        sys.argv[1:] = [*flags, *BRIEFLY[verb]]
        runpy.run_module(f"pipelines.{verb}", run_name="__main__")  # It exits on a failure.


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", ["crobust"])
    log = logging.getLogger("tf_crobust")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(log, name, getattr(log, name))
    with support.unoptimised():
        yield tmp_path
    log.setLevel(logging.NOTSET)
    for module in ("mine", "haze"):
        sys.modules.pop(module, None)


@pytest.mark.slow
def test_the_tutorial_hardens_a_model_and_passes_its_gate(folder):
    names = {}
    exec("\n".join(blocks("docs/tutorial.md", "python")), names)
    before, after = names["before"], names["after"]
    assert after.robust_accuracy["union"] > before.robust_accuracy["union"] + 0.1
    assert after.random_accuracy > before.random_accuracy
    assert "Better, by more than chance" in (folder / "runs/report/report.html").read_text("utf-8")


@pytest.mark.slow
def test_an_attack_and_a_defence_are_added_from_outside(folder):
    attack, defence, use = blocks("docs/extending.md", "python")
    (folder / "mine.py").write_text(attack + defence, encoding="utf-8")
    names = {}
    exec(use, names)
    assert names["results"].accuracy["turn_then_step"] < names["results"].accuracy["clean"]
    run_commands("docs/extending.md")
    found = cr.Results.load("runs/mine/results")
    assert (found.training["defense"], list(found.accuracy)) == (
        "mine:NoisyWarps",
        ["clean", "turn_then_step"],
    )


@pytest.mark.skipif(not compat.KERAS_3, reason="Keras 2 cannot open the shipped models")
@pytest.mark.slow
def test_a_transform_is_added_from_outside(folder):
    transform, use = blocks("docs/transforms.md", "python")
    (folder / "haze.py").write_text(transform, encoding="utf-8")
    names = {}
    exec(use, names)
    assert 0 < names["results"].certified["rt"] <= names["results"].searched["rt"]
    run_commands("docs/transforms.md")
    assert cr.Results.load("runs/haze/results").threat.space.names[3:] == ("zoom", "haze")


@pytest.mark.skipif(not compat.KERAS_3, reason="Keras 2 cannot open the shipped models")
@pytest.mark.slow
def test_the_readme_runs(folder):
    names = {}
    exec("\n".join(blocks("README.md", "python")), names)
    assert names["results"].num_examples
    run_commands("README.md")


def test_every_module_and_public_name_has_a_docstring():
    trees = {
        path: ast.parse(path.read_text(encoding="utf-8"))
        for path in (ROOT / "tf_crobust").rglob("*.py")
    }
    kinds = (ast.FunctionDef, ast.ClassDef)
    tops = [
        (path, node)
        for path, tree in trees.items()
        for node in tree.body
        if isinstance(node, kinds)
    ]
    methods = [
        (top, node) for _, top in tops for node in top.body if isinstance(node, ast.FunctionDef)
    ]
    # An override may leave it to its base class.
    described = {node.name for _, node in methods if ast.get_docstring(node)}
    missing = [path.name for path, tree in trees.items() if not ast.get_docstring(tree)]
    missing += [
        node.name for _, node in tops if node.name[0] != "_" and not ast.get_docstring(node)
    ]
    missing += [
        f"{top.name}.{node.name}"
        for top, node in methods
        if isinstance(top, ast.ClassDef) and "_" not in (top.name[0], node.name[0])
        if not (ast.get_docstring(node) or (top.bases and node.name in described))
    ]
    assert missing == []
