"""Know the images that trained a model by their content, so that no figure is taken on them."""

import dataclasses
import hashlib
import io
import zipfile
from collections.abc import Iterable

import numpy as np

from tf_crobust.data.examples import Examples
from tf_crobust.runtime import compat
from tf_crobust.store import files, records, saving, spool

FILE, FORMAT = "training_images.npz", 1
_DECODED_AT_ONCE = 64


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingImages:
    """A 64-bit digest of each image's pixels, and the names of the classes that they trained."""

    digests: np.ndarray
    class_names: list[str] | None = None

    @classmethod
    def of(cls, examples: Examples, class_names: list[str] | None = None) -> "TrainingImages":
        """From the examples of a run."""
        batches = examples.records(0).batch(_DECODED_AT_ONCE).map(examples.decode)
        blocks = (images.numpy() for images, _ in compat.without_autotuning(batches))
        return cls(np.unique(_digests(blocks)), class_names)

    @classmethod
    def of_model(cls, path: files.PathLike) -> "TrainingImages | None":
        """What a run's folder, a SavedModel or a `.keras` file of ours carries."""
        if not (content := saving.read_extra(path, FILE)):
            return None
        with records.naming_damage(files.join(path, FILE)):
            try:
                arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))
            except (zipfile.BadZipFile, EOFError) as error:
                raise ValueError(error) from error
            files.check_format(path, int(arrays["format"]), FORMAT)
            return cls(arrays["digests"], arrays["class_names"].tolist() or None)

    def after(self, earlier: "TrainingImages | None") -> "TrainingImages":
        """With the images of the run that this one went on from."""
        digests = np.union1d(self.digests, earlier.digests) if earlier else self.digests
        return dataclasses.replace(self, digests=digests)

    def holds(self, images: np.ndarray) -> np.ndarray:
        """Whether each image is among them."""
        return np.isin(_digests(spool.blocks(images)), self.digests)

    def as_bytes(self) -> bytes:
        """The content of its file."""
        names, content = np.array(self.class_names or [], str), io.BytesIO()
        np.savez(content, format=FORMAT, digests=self.digests, class_names=names)
        return content.getvalue()


def _digests(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """At 256 levels, so that an image is the same one as uint8 and as floats."""
    digests = [
        hashlib.blake2b(image.tobytes(), digest_size=8).digest()
        for block in blocks
        for image in (block if block.dtype == np.uint8 else np.round(255 * block).astype(np.uint8))
    ]
    return np.frombuffer(b"".join(digests), "<u8")
