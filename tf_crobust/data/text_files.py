"""Read a user's text file, and split it into cells."""

import csv
import io

import pandas as pd

from tf_crobust.errors import UserError
from tf_crobust.store import files


def read_text(path: str) -> str:
    """The file as UTF-8, with or without a byte-order mark, and with plain line ends."""
    try:
        return io.TextIOWrapper(io.BytesIO(files.read_bytes(path)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8: save it again as UTF-8.") from error


def split_cells(path: str, text: str, delimiter: str) -> pd.DataFrame:
    """Stripped cells, indexed by line number. Empty rows are dropped, and short ones get NaN."""
    # pandas.read_csv loses line numbers, and refuses a row that is longer than the first.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise UserError(f"Line {reader.line_num} of {path} is not CSV: {error}.") from error
    filled = {line: row for line, row in rows if any(row)}
    return pd.DataFrame.from_dict(filled, orient="index")
