"""Tell from a name what kind of data set it is."""

import os
from collections.abc import Sequence

from tf_crobust.config import DataConfig
from tf_crobust.data.examples import Source
from tf_crobust.data.folder import FolderSource
from tf_crobust.data.npz import npy_files, open_mnist_5k, open_npy, open_npz
from tf_crobust.errors import UserError
from tf_crobust.store import files

_CONVERSIONS = {
    ".csv": """If it lists pictures, put it in their folder as labels.csv, and name the folder. If \
it holds pixels, convert it, with your own HEIGHT and WIDTH:

    table = pandas.read_csv({path!r})
    labels = table.pop("label").to_numpy()
    images = table.to_numpy().reshape(len(table), HEIGHT, WIDTH, -1)
    numpy.savez("data.npz", x=images, y=labels)
""",
    ".parquet": """Convert it, with the names of your own columns:

    table = pandas.read_parquet({path!r})
    images = [PIL.Image.open(io.BytesIO(cell["bytes"])) for cell in table["image"]]
    numpy.savez("data.npz", x=numpy.stack(images), y=table["label"].to_numpy())
""",
}


def open_source(
    config: DataConfig,
    split: str = "train",
    class_names: Sequence[str] | None = None,
    background: float = 0.0,
) -> Source:
    """Opens a data set.

        images, labels = open_source(DataConfig("mnist_5k")).first("test", 100)

    Args:
        split: `train` or `test`, whichever must be there.
        class_names: the classes of the model at hand, by which a folder is labelled.
        background: what shows through transparent pixels.
    """
    name = config.dataset
    if name == "mnist_5k":
        return open_mnist_5k(config, split)
    if name.lower().endswith(".npz"):
        return open_npz(config, split)
    if name.lower().endswith(".npy") and files.gfile.exists(name):
        return open_npy(config, split)
    if files.gfile.isdir(name):
        if _holds_arrays(name):
            return open_npy(config, split)
        if not files.gfile.exists(files.join(name, "dataset_info.json")):
            return FolderSource(config, split, class_names, background)
    elif files.gfile.exists(name):
        way_out = _CONVERSIONS.get(os.path.splitext(name)[1].lower(), "Check --dataset.")
        raise UserError(
            f"{name} is not an .npz file, an .npy file or a folder. {way_out.format(path=name)}"
        )
    elif name.startswith((".", "/", "~")) or name.endswith(".npy") or not files.is_local(name):
        raise UserError(f"There is no file or folder at {name}: check --dataset.")

    from tf_crobust.data.tfds import TfdsSource  # TFDS takes seconds to import.

    return TfdsSource(config, background)


def open_split(config: DataConfig, split: str, names: list[str] | None, fill: float) -> Source:
    """The source that holds `test` or `validation`."""
    return open_source(config, "test" if split == "test" else "train", names, fill)


def _holds_arrays(folder: str) -> bool:
    """Arrays that lie beside folders of pictures are only a copy of those."""
    paths = [files.join(folder, name) for name in files.names_in(folder)]
    has_arrays = any(path.lower().endswith(".npy") for path in paths)
    return has_arrays and not any(map(files.gfile.isdir, paths)) and len(npy_files(folder)) > 1
