"""The names that programs know from `tf_crobust.folders`. The code is in `tf_crobust.store`."""

from tf_crobust import files
from tf_crobust.store.jobs import holds_same_job, locked, refuse_taken
from tf_crobust.store.ownership import OwnedFolder

__all__ = ["holds_same_job", "locked", "refuse_taken", "sweep_drafts"]


def sweep_drafts(folder: files.PathLike) -> None:
    """Removes what a killed writer of ours left half done in a job's folder."""
    OwnedFolder(folder).sweep_drafts()
