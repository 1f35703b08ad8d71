"""Tell from a name what kind of data set it is."""

from collections.abc import Sequence

from tf_crobust.config import DataConfig, HeldData
from tf_crobust.data import classes, parquet
from tf_crobust.data.examples import Source
from tf_crobust.data.folder import FolderSource, pictures_below
from tf_crobust.data.held import HeldSource
from tf_crobust.data.npz import npy_files, open_mnist_5k, open_npy, open_npz
from tf_crobust.errors import UserError, first_line
from tf_crobust.store import files

_FROM_CSV = """If it lists pictures, put it in their folder as labels.csv, and name the folder. If \
it holds pixels, convert it, with your own HEIGHT and WIDTH:

    table = pandas.read_csv({path!r})
    labels = table.pop("label").to_numpy()
    images = table.to_numpy().reshape(len(table), HEIGHT, WIDTH, -1)
    numpy.savez("data.npz", x=images, y=labels)
"""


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
        class_names: the classes of the model at hand, to which the data's are matched by name.
        background: what shows through transparent pixels.
    """
    source = _labelled(_open(config, split, background))
    if class_names:
        found = classes.match(source.class_names, class_names, lambda: len(class_names))
        if found.written:
            source.renumber(found.written)
    return source


def open_split(config: DataConfig, split: str, background: float) -> Source:
    """The source of any split, with its classes as written. `test` need have no labels."""
    if split == "test":
        return _open(config, split, background)
    return _labelled(_open(config, "train", background))


def _labelled(source: Source) -> Source:
    if not source.has_labels:
        raise UserError(
            f"{source.name} has no labels, which this needs. A folder gives them by class folders, "
            "such as cat/1.png, or in a labels.csv."
        )
    return source


def _open(config: DataConfig, split: str, background: float) -> Source:
    name = config.dataset
    if isinstance(name, HeldData):
        return HeldSource(config)
    if HeldData.NAME.fullmatch(name):
        raise UserError("The images were handed over in Python: give them again, or --dataset.")
    if name == "mnist_5k":
        return open_mnist_5k(config, split)
    if name.lower().endswith(".npz"):
        return open_npz(config, split)
    if name.lower().endswith(".npy") and files.gfile.exists(name):
        return open_npy(config, split)
    is_tfds = files.exists(name, "dataset_info.json")
    if not is_tfds and (paths := parquet.files_of(name)) and not _holds_pictures(name):
        return parquet.ParquetSource(config, paths, split, background)
    if files.gfile.isdir(name):
        if _holds_arrays(name):
            return open_npy(config, split)
        if not is_tfds:
            return FolderSource(config, split, background)
    elif files.gfile.exists(name):
        way_out = (
            _FROM_CSV.format(path=name) if name.lower().endswith(".csv") else "Check --dataset."
        )
        raise UserError(f"{name} is not an .npz, .npy or .parquet file, or a folder. {way_out}")
    elif (
        name.startswith((".", "/", "~"))
        or name.endswith((".npy", ".parquet"))
        or not files.is_local(name)
    ):
        raise UserError(f"There is no file or folder at {name}: check --dataset.")

    try:
        from tf_crobust.data.tfds import TfdsSource  # TFDS takes seconds to import.
    except Exception as error:
        raise UserError(
            f"TFDS fails to import ({first_line(error)}). It needs TensorFlow 2.20 or later, or "
            'else pip install ".[addons]" in the checkout.'
        ) from error

    return TfdsSource(config, background)


def _holds_pictures(folder: str) -> bool:
    """A Parquet file that lies beside pictures only describes them."""
    return files.gfile.isdir(folder) and any(pictures_below(folder))


def _holds_arrays(folder: str) -> bool:
    """Arrays that lie beside folders of pictures are only a copy of those."""
    paths = [files.join(folder, name) for name in files.names_in(folder)]
    has_arrays = any(path.lower().endswith(".npy") for path in paths)
    return has_arrays and not any(map(files.gfile.isdir, paths)) and len(npy_files(folder)) > 1
