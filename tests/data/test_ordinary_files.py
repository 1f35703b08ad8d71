"""Pictures, tables and arrays as people have them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

import tf_crobust as cr
from tests import support
from tests.data.test_folder import PIXELS, read, save


@pytest.mark.parametrize(
    "stored",
    [np.float32(PIXELS / 255), np.float32(PIXELS), np.int32(PIXELS), np.int32(PIXELS) * 257],
)
def test_deep_tiffs_give_their_own_pixels(stored, tmp_path):
    save(Image.fromarray(stored), tmp_path / "a" / "scan.tif")
    np.testing.assert_array_equal(read(tmp_path)[1][0, ..., 0], PIXELS)


def test_a_tiff_of_no_known_scale_is_refused(tmp_path):
    save(Image.fromarray(np.float32(PIXELS) - 100), tmp_path / "a" / "scan.tif")
    with pytest.raises(cr.UserError, match="scan.tif has pixels from -100"):
        read(tmp_path)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_rotated_tiff_that_is_not_square_stands_upright(compression, tmp_path):
    lying = Image.fromarray(PIXELS).rotate(90, expand=True)
    tags = {ExifTags.Base.Orientation: 6}
    save(lying, tmp_path / "a" / "scan.tiff", tiffinfo=tags, compression=compression)
    np.testing.assert_array_equal(read(tmp_path)[1][0, ..., 0], PIXELS)


@pytest.mark.parametrize(
    ("depth", "row", "clear"), [(4, b"\x3c", 3), (16, struct.pack(">HH", 0x3333, 0xCCCC), 0x3333)]
)
def test_a_transparent_grey_level_shows_the_fill(depth, row, clear, tmp_path):
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 2, 1, depth, 0, 0, 0, 0),
        b"tRNS" + struct.pack(">H", clear),
        b"IDAT" + zlib.compress(b"\0" + row),
        b"IEND",
    ]
    framed = [struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks]
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "grey.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    assert read(tmp_path, background=1.0)[1].ravel().tolist() == [255, 204]


@pytest.mark.parametrize(
    ("x", "y", "named"),
    [
        ("x.npy", "y.npy", "x.npy"),
        ("X_test.npy", "y_test.npy", ""),
        ("digits_images.npy", "digits_labels.npy", "digits_images.npy"),
    ],
)
def test_a_pair_of_npy_files(x, y, named, tmp_path):
    images, labels = support.digits()
    np.save(tmp_path / x, images)
    with pytest.raises(cr.UserError, match="needs a partner"):
        read(tmp_path / x)
    np.save(tmp_path / y, labels)
    support.assert_same_arrays(read(tmp_path / named)[1:], [images, labels])


@pytest.fixture
def flat(tmp_path):
    for level in range(3):
        save(Image.new("L", (2, 2), level), tmp_path / f"{level}.png")
    return tmp_path


@pytest.mark.parametrize(
    "table",
    [
        "filename,label\n0.png,dog\n1.png,cat\n2.png,dog\n",
        "0.png,dog\n1.png,cat\n2.png,dog",
        "\ufeffPets\r\n\r\nLabel;File;\r\ndog ; 0.PNG;\r\n;;\r\ncat;.\\1.png;\r\ndog;2.png;\r\n",
        'row,id,class,note\n7,2,dog,"a, b"\n8,1,cat,\n9,0,dog,\n',
        "image\tbreed\n0\tdog\n1\tcat\n2\tdog\n",
    ],
)
def test_a_flat_folder_with_a_table_of_labels(table, flat):
    (flat / "labels.csv").write_bytes(table.encode())
    source, images, labels = read(flat)
    named = {
        int(image.max()): source.class_names[y] for image, y in zip(images, labels, strict=True)
    }
    assert named == {0: "dog", 1: "cat", 2: "dog"}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("0.png,dog\n9.png,cat", "Line 2 .* '9.png'"),
        ("9.png,dog\n1.png,cat", "Line 1 .* '9.png'"),
        ("0.png,dog\n1.png,", "Line 2 .* no label"),
        ("0.png,dog\n0.png,cat", "Line 2 .* second label"),
        ("0.png,dog\n1.png,Dog", "both 'Dog' and 'dog'"),
        ("0.png,dog\n1.png,dog\u200b", "spell a class one way"),
        ('0.png,dog\n1.png,"cat\n2.png,dog\n', "close the quote"),
        ("0.png,dog\n1.png,cat, tabby\n2.png,dog", "Line 2 .* too many ','"),
        ("file,kind,age\n0.png,dog,3", "one column of labels"),
        ("row,id,label\n0,2,dog\n1,1,cat\n2,0,dog", "which column"),
    ],
)
def test_a_table_that_is_ambiguous_names_the_cause(table, message, flat):
    (flat / "labels.csv").write_text(table)
    with pytest.raises(cr.UserError, match=message):
        read(flat)
