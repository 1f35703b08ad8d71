import json
import subprocess
import sys

import pytest

from pipelines.cli import VERBS
from tests import support
from tests.processes import Verb

_WITHOUT_TENSORFLOW = (
    "import sys; sys.modules['tensorflow'] = None; from pipelines.cli import main; main()"
)


def quickly(*arguments):
    command = [sys.executable, "-c", _WITHOUT_TENSORFLOW, *arguments]
    return subprocess.run(command, cwd=support.ROOT, capture_output=True, text=True)


def run(verb, *flags):
    return Verb(verb, *flags).finish()


@pytest.mark.parametrize("verb", VERBS)
def test_help_needs_no_tensorflow(verb):
    done = quickly(verb, "--help")
    assert done.returncode == 0
    assert ("xla" if verb == "selftest" else "_dir") in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fly", "no verb"),
        ("train --output_dir=x", "--dataset is required"),
        ("train --dataset=mnist --defence=all", "defense"),
        ("train --dataset=mnist --epsilon=8", "8/255"),
        ("train --dataset=flowers --output_dir=x", "--epsilon"),
        ("train --dataset=mnist --beta=-1", "beta"),
        ("train --flagfile=gone.flags", "gone.flags"),
        ("evaluate --model=x --attacks=fgsm", "fgsm"),
        ("evaluate --model=x --attacks=pgd --threats=rt", "only standard"),
        ("evaluate --model=x --input_std=0,1/0", "input_std"),
        ("tune --dataset=mnist --min_beta=9 --max_beta=3", "max_beta"),
        ("study --dataset=mnist --shard=0/3", "from 1 to N"),
        ("study --dataset=mnist --defenses=all:six", "NAME:BETA"),
        ("report", "FOLDER"),
        ("theory --dimension=10 --swaps=10", "swaps"),
    ],
)
def test_flag_errors_are_one_line_and_need_no_tensorflow(arguments, message):
    done = quickly(*arguments.split())
    assert done.returncode == 2
    [line] = done.stderr.splitlines()
    assert message in line


@pytest.mark.slow
def test_a_missing_file_is_all_that_a_new_interpreter_prints(tmp_path):
    flags = support.train_flags(tmp_path / "gone.npz", tmp_path / "run")
    command = [sys.executable, "-m", "pipelines.train", *flags]
    done = subprocess.run(command, cwd=support.ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines() == [
        "Running on the CPU",
        f"Error: There is no file at {tmp_path}/gone.npz: check --dataset.",
    ]
    assert not (tmp_path / "run").exists()


def test_export_evaluate_verify_and_report(finished_run, tmp_path):
    model, results = tmp_path / "model", tmp_path / "results"
    assert run("export", f"--run_dir={finished_run}", f"--output_dir={model}")[0] == 0
    flags = ["--attacks=pgd,rt", "--num_examples=7", "--epsilon=8/255"]
    code, output = run("evaluate", f"--model={model}", f"--output_dir={results}", *flags)
    record = json.loads((results / "results.json").read_text())
    assert code == 0
    assert "ε = 0.03137, ±12°" in output
    assert f"{record['accuracy']['rt']:.2%}" in output
    assert "7 of the 10 classes" in output
    assert "name it again with --model" in run("verify", f"--results_dir={results}")[1]
    assert run("verify", f"--results_dir={results}", f"--model={model}")[0] == 0
    code, output = run("report", results, f"--output_dir={tmp_path / 'page'}")
    assert code == 0
    assert f"{100 * record['accuracy']['rt']:.1f}" in output
    record["accuracy"]["rt"] += 0.01
    (results / "results.json").write_text(json.dumps(record))
    assert run("verify", f"--results_dir={results}", f"--model={model}")[0] == 1


@pytest.mark.slow
def test_the_demo_leaves_two_models_and_a_page(tmp_path):
    code, output = run(
        "demo", f"--output_dir={tmp_path}", "--epochs=1", "--train_examples=96", "--num_examples=2"
    )
    assert code == 0, output
    assert output.endswith(f"{tmp_path}/report.html\n")
    assert len(output.splitlines()) <= 24
    assert "TRADES All" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert (
        len(list(tmp_path.glob("*/saved_model")))
        == len(list(tmp_path.glob("*/results/results.json")))
        == 2
    )
