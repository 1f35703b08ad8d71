"""What an evaluation found, and the files that hold it."""

from tf_crobust.results.record import (
    ARRAYS,
    AT_RANDOM,
    COMPARISON,
    DETAILS,
    EXHIBITS,
    FORMAT,
    PAGE,
    PROOFS,
    RECORD,
    UNFINISHED,
    VERDICTS,
    WITNESSES,
    Results,
    interval,
)

__all__ = [
    "ARRAYS",
    "AT_RANDOM",
    "COMPARISON",
    "DETAILS",
    "EXHIBITS",
    "FORMAT",
    "PAGE",
    "PROOFS",
    "RECORD",
    "UNFINISHED",
    "VERDICTS",
    "WITNESSES",
    "Results",
    "interval",
]
