import csv
import dataclasses
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tf_crobust as cr
from pipelines import program, shared_flags
from pipelines import study as study_program
from tests import support
from tf_crobust import study
from tf_crobust.config import STUDY_ATTACKS
from tf_crobust.training import forecast, recipes

THREAT = cr.ThreatModel(0.04, 12, 0)
GRID = cr.StudyConfig(
    ("natural", "linf"),
    (2,),
    num_examples=10,
    effort=0.02,
    attack_pgd_steps=5,
    stability_examples=8,
)
KEPT = ("config.json", "results.json", "stability.npz")


@pytest.fixture(scope="module")
def config(digits_npz):
    return support.train_config(digits_npz, threat=THREAT)


@pytest.fixture(scope="module")
def merged(config, tmp_path_factory):
    """Two shards on two machines, of which the second sends only its small files."""
    here, there = tmp_path_factory.mktemp("here"), tmp_path_factory.mktemp("there")
    for shard, folder in (("1/2", here), ("2/2", there)):
        cr.run_study(config, dataclasses.replace(GRID, shard=shard), folder)
    (here / "linf-beta2-seed0").mkdir()
    for name in KEPT:
        shutil.copy(there / "linf-beta2-seed0" / name, here / "linf-beta2-seed0")
    return here


@pytest.mark.slow
def test_done_rows_are_skipped_and_all_reach_the_table_and_figures(config, merged, monkeypatch):
    monkeypatch.setattr(study.run, "_finish", None)
    text = cr.run_study(config, GRID, merged)
    rows = list(csv.DictReader((merged / "table.csv").read_text(encoding="utf-8").splitlines()))
    assert [(row["defense"], row["beta"]) for row in rows] == [("natural", ""), ("linf", "2.0")]
    record = json.loads((merged / "linf-beta2-seed0/results.json").read_text(encoding="utf-8"))
    assert {name: float(rows[1][name]) for name in record["accuracy"]} == record["accuracy"]
    assert set(record["accuracy"]) == {"clean", *STUDY_ATTACKS} - {"standard"}
    assert "standard" in record["witness_sets"]
    assert record["settings"]["pgd_steps"] == 5
    assert float(rows[1]["training_seconds"]) > 0
    assert "TRADES ℓ∞" in text
    assert len(list(merged.glob("figure[123].png"))) == 3
    assert cr.verify(merged / "natural-seed0")


@pytest.mark.slow
def test_other_settings_are_refused_by_name(config, merged):
    with pytest.raises(cr.UserError, match="its epochs is 2, not 3"):
        cr.run_study(dataclasses.replace(config, epochs=3), GRID, merged)
    with pytest.raises(cr.UserError, match="its num_examples is 10, not 11"):
        cr.run_study(config, dataclasses.replace(GRID, num_examples=11), merged)


@pytest.mark.slow
def test_a_dry_run_times_what_is_left_and_writes_nothing(config, merged, monkeypatch):
    before = sorted(merged.rglob("*"))
    monkeypatch.setattr(forecast, "_seconds_per_call", lambda job, _: (job(), 3.0)[1])
    lines = study.estimate(config, dataclasses.replace(GRID, seeds=(0, 1)), merged).splitlines()
    assert lines[2].split() == ["linf-beta2-seed0", "(done)", *["0", "s"] * 4]
    assert lines[4].split()[:3] == ["linf-beta2-seed1", "60", "s"]
    assert sorted(merged.rglob("*")) == before


@pytest.mark.slow
def test_a_diverged_row_does_not_stop_the_others(config, tmp_path):
    grid = dataclasses.replace(
        GRID, defenses=("rt", "natural"), betas=(1e39,), stability_examples=0
    )
    with pytest.raises(cr.UserError, match=r"lacks rt-beta1e\+39-seed0"):
        cr.run_study(dataclasses.replace(config, pgd_steps=None), grid, tmp_path)
    assert "Natural" in (tmp_path / "table.md").read_text(encoding="utf-8")


def test_joint_joins_a_study_with_its_own_search_and_no_beta(config, tmp_path):
    open_search = dataclasses.replace(config, pgd_steps=None, epochs=None)
    rows = study.rows.Study(open_search, cr.StudyConfig(("all:6", "joint")), tmp_path, None).rows
    found = [(row.name, row.plan.config.pgd_steps, row.plan.pipeline.rt_draws) for row in rows]
    assert found == [("all-beta6-seed0", 5, 3), ("joint-seed0", 4, 3)]
    assert len({row.plan.total_steps for row in rows}) == 1


def test_the_attacks_are_the_papers_unless_others_are_named():
    flags = study_program.FLAGS
    flags.unparse_flags()
    program.parse(flags, ["--dataset=mnist", "--output_dir=unused", "--attacks=pgd,standard"])
    named = cr.StudyConfig(**flags.given_for(cr.StudyConfig))
    assert named.attack_config().attacks == ("pgd", "standard")
    assert cr.StudyConfig().attack_config().attacks == STUDY_ATTACKS
    with pytest.raises(cr.UserError, match="pdg"):
        cr.StudyConfig(attacks=["pdg"])


@given(st.integers(1, 12), st.lists(st.integers(0, 5), min_size=1, max_size=3))
def test_shards_share_out_every_row_once(count, seeds):
    grid = cr.StudyConfig(("natural", "linf", "rt", "union:6", "composition:6", "all"), seeds=seeds)
    shards = [dataclasses.replace(grid, shard=f"{n + 1}/{count}") for n in range(count)]
    dealt = [point for shard in shards for point in shard.points_of_shard()]
    assert sorted(dealt) == sorted(set(grid.points()))
    assert len(dealt) == 12 * len(set(seeds))


@pytest.mark.parametrize(
    ("name", "shape", "recipe", "rows"),
    [
        ("paper_mnist", (28, 28, 1), ("small_cnn", 100, 40, 0.01, 0.01, 0), 16),
        ("paper_cifar10", (32, 32, 3), ("wrn-34-10", 76, 10, 0.007, 0.1, 2e-4), 16),
        ("two_cores_mnist", (28, 28, 1), ("half_width_cnn", 3), 21),
        ("two_cores_cifar10", (32, 32, 3), ("small_pooled_resnet", 4, 3), 21),
    ],
)
def test_the_flag_files_hold_their_recipes(name, shape, recipe, rows):
    flags = study_program.FLAGS
    flags.unparse_flags()
    path = support.ROOT / f"pipelines/flags/{name}.flags"
    program.parse(flags, [f"--flagfile={path}", "--output_dir=unused"])
    filled = recipes.fill_in(shared_flags.train_config(flags), shape, 50_000)
    names = ("network", "epochs", "pgd_steps", "pgd_step_size", "learning_rate", "weight_decay")
    assert tuple(getattr(filled, name) for name in names)[: len(recipe)] == recipe
    assert len(cr.StudyConfig(**flags.given_for(cr.StudyConfig)).points()) == rows
