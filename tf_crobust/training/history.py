"""`history.csv` and the TensorBoard log. Both are drawn from the checkpointed history."""

import tensorflow as tf

from tf_crobust.store import files
from tf_crobust.store.ownership import OwnedFolder
from tf_crobust.training.checkpoints import Progress

CSV_FILE = "history.csv"
LOG_FOLDER = "tensorboard"
_SCALARS = ("loss", "accuracy", "val_loss", "val_accuracy", "val_weak_attack_accuracy")


def write(run_dir: files.PathLike, progress: Progress) -> None:
    """Replaces both whole, so that a resumed run neither loses nor repeats a row."""
    owned = OwnedFolder(run_dir)
    owned.write_csv(CSV_FILE, ("epoch", "step", *_SCALARS, "seconds"), progress.history)
    # TensorBoard follows one file as it grows, so the name and the earlier bytes stay the same.
    # `tf.summary` cannot do that: it names a new file each time, and stamps events with the clock.
    with (
        files.staged(owned.claim(f"{LOG_FOLDER}/events.out.tfevents.0.crobust")) as local,
        tf.io.TFRecordWriter(local) as log,
    ):
        log.write(tf.compat.v1.Event(file_version="brain.Event:2").SerializeToString())
        for row in sorted(progress.batches + progress.history, key=lambda row: row["step"]):
            event = tf.compat.v1.Event(step=row["step"], wall_time=row["time"])
            for name in (*_SCALARS, "batch_loss", "batch_accuracy"):
                if name in row:
                    event.summary.value.add(tag=name, simple_value=row[name])
            log.write(event.SerializeToString())
