"""Results that people publish name no folder of their machine, and still verify."""

import shutil

import tf_crobust as cr
from tests import support


def test_results_hold_no_absolute_path_and_verify_where_they_move_to(tmp_path, digits_npz):
    project = tmp_path / "project"
    project.mkdir()
    shutil.copy(digits_npz, data := project / "digits.npz")
    support.digit_network().save(start := project / "team.keras")
    settings = {"defense": "natural", "network": None, "init_from": str(start), "epochs": 1}
    cr.train(support.train_config(str(data), **settings), project / "run")
    command = f"crobust evaluate --model={project}/run --dataset {data}"
    given = {"config": cr.AttackConfig(["pgd"]), "surrogate": start, "command": command}
    cr.evaluate_dataset(project / "run", **given, output_dir=project / "public/results")
    cr.compare([project / "public/results"], project / "public/report")
    for path in filter(lambda path: path.is_file(), (project / "public").rglob("*")):
        assert tmp_path.name.encode() not in path.read_bytes(), path
    assert cr.verify(project.rename(tmp_path / "elsewhere") / "public/results")


def test_a_path_that_would_spell_out_the_home_folder_is_cut_to_its_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home/alice"))
    home.mkdir(parents=True)
    support.digit_network().save(home / "team.keras")
    support.evaluate(home / "team.keras", ["none"], output_dir=tmp_path / "public")
    assert "alice" not in (tmp_path / "public/results.json").read_text(encoding="utf-8")
    assert cr.verify(tmp_path / "public", None, *support.digits())
