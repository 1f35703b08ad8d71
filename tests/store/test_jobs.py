"""A job's folder takes one process and one set of settings."""

import dataclasses

import pytest

import tf_crobust as cr
from tf_crobust.store import records
from tf_crobust.store.jobs import JobKind, job_folder

KIND = JobKind("notes.json", compared=("settings",), products=("out.csv",), ignored=("path",))


def begin(folder, writes=True, **settings):
    with job_folder(KIND, folder, {"settings": settings}, writes) as opened:
        opened.begin()
        return opened.stored


def test_a_job_resumes_with_its_own_settings_alone(tmp_path):
    assert begin(tmp_path, sizes=(1, 2), path="here") is None
    assert begin(tmp_path, sizes=(1, 2), path="there")["settings"]["path"] == "here"
    with pytest.raises(cr.UserError, match=r"its sizes is \[1, 2\], not \[1, 3\]"):
        begin(tmp_path, sizes=(1, 3))


def test_a_taken_name_is_refused_before_anything_is_written(tmp_path):
    (tmp_path / "out.csv").write_text("mine")
    with pytest.raises(cr.UserError, match="already holds out.csv"):
        begin(tmp_path)
    assert not (tmp_path / KIND.record).exists()


def test_a_worker_needs_no_lock_and_writes_nothing(tmp_path):
    with job_folder(KIND, tmp_path, {"settings": {}}):
        with pytest.raises(cr.UserError, match="Another process"):
            begin(tmp_path)
        begin(tmp_path, writes=False)
    assert not (tmp_path / KIND.record).exists()


def test_only_the_lock_holder_removes_drafts(tmp_path):
    begin(tmp_path)
    draft = tmp_path / ".notes.json.0badf00d.draft"
    draft.touch()
    begin(tmp_path, writes=False)
    assert draft.exists()
    begin(tmp_path)
    assert not draft.exists()


def test_a_threat_field_that_a_record_leaves_out_is_unset(monkeypatch):
    fields = [("max_haze", float, 0.0), ("extras", tuple, ())]
    grown = dataclasses.make_dataclass("Grown", fields, bases=(cr.ThreatModel,), frozen=True)
    monkeypatch.setattr(records, "ThreatModel", grown)

    def differences(stored, wanted):
        return list(records.differences("settings", {"threat": stored}, {"threat": wanted}, ()))

    unset, hazy = {"max_haze": 0.0, "extras": []}, {"max_haze": 0.1}
    assert differences({}, unset) == differences(unset, {}) == []
    assert differences({}, hazy) == ["its max_haze is 0.0, not 0.1"]
    assert differences(hazy, {}) == ["its max_haze is 0.1, not 0.0"]
    assert "max_fog is from a later release" in differences({"max_fog": 1}, {})[0]
