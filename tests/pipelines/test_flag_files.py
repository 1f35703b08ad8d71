import pytest

import tf_crobust as cr
from pipelines import flag_files, program, shared_flags

CLEAN = "--dataset=mes données\\a.npz\n--output_dir=out\n--epsilon=8/255\n--norandom_flip\n"


def parsed(path, content):
    path.write_bytes(content)
    values = shared_flags.Flags()
    shared_flags.define_training(values)
    program.parse(values, [f"--flagfile={path}"])
    return shared_flags.train_config(values)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "  # why\n\n").encode(),
        CLEAN.replace("=", " = ").replace("--", "\t--").encode(),
        CLEAN.replace("=mes", '="mes').replace(".npz", '.npz"').rstrip().encode(),
    ],
)
def test_files_as_people_save_them(content, tmp_path):
    data, threat = cr.DataConfig("mes données\\a.npz"), cr.ThreatModel(8 / 255)
    assert parsed(tmp_path / "run.flags", content) == cr.TrainConfig(
        data, threat, random_flip=False
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"--seed=1\nbeta=6", "Line 2"),
        (b'--output_dir="run #2', "does not close"),
        (b"--flagfile=run.flags", "itself"),
    ],
)
def test_what_cannot_be_read_names_the_cause(content, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(cr.UserError, match=message):
        parsed(tmp_path / "run.flags", content)


@pytest.mark.parametrize(
    ("line", "folder"),
    [
        ('--output_dir="run #2"', "run #2"),
        ("--output_dir='a --b'  # quoted", "a --b"),
        ("--output_dir “my run”", "my run"),
        ("--output_dir=run#2 #3", "run#2"),
        (r"--seed=3 --output_dir=C:\runs\new --norandom_flip", r"C:\runs\new"),
        ("--output_dir=Ana's run --seed 3", "Ana's run"),
    ],
)
def test_a_value_is_what_was_typed(line, folder, tmp_path):
    (tmp_path / "run.flags").write_text(line, encoding="utf-8")
    values = shared_flags.Flags()
    shared_flags.define_training(values)
    program.parse(values, [f"--flagfile={tmp_path / 'run.flags'}"])
    assert (values.output_dir, values.seed) == (folder, 3 if "seed" in line else 0)


@pytest.mark.parametrize(
    "name", ["paper_mnist", "paper_mnist.flags", "pipelines/flags/paper_mnist.flags"]
)
def test_a_shipped_file_is_found_from_any_folder_unless_the_user_has_that_name(
    name, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert "--epochs=100" in flag_files.expand([f"--flagfile={name}"])
    with pytest.raises(cr.UserError, match="Cannot read the flag file"):
        list(flag_files.expand([f"--flagfile=mine/{name}"]))
    (own := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    own.write_text("--epochs=1", encoding="utf-8")
    assert list(flag_files.expand([f"--flagfile={name}"])) == ["--epochs=1"]
