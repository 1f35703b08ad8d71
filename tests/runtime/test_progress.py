import logging

from tqdm import tqdm

from tf_crobust.runtime import progress


def test_a_log_file_gets_whole_lines(capsys, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "tf_crobust")
    with progress.progress_bar(desc="Work", total=2) as bar:
        tqdm.write("early", file=bar.fp)
        monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
        bar.update()
        bar.refresh()
    early, line, end = capsys.readouterr().err.split("\n")
    assert (early, line[:9], end) == ("early", "Work  50%", "")
