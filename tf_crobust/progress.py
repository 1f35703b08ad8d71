"""Progress bars with the time left."""

import logging
import sys
from typing import Any

from tqdm import tqdm


def progress_bar(shown: bool = True, **options: Any) -> tqdm:
    """A bar on stderr when our log shows INFO. In a log file it writes twice a minute."""
    interval = 0.2 if sys.stderr.isatty() else 30.0
    return tqdm(
        disable=not (shown and logging.getLogger("tf_crobust").isEnabledFor(logging.INFO)),
        mininterval=interval,
        maxinterval=2 * interval,
        delay=interval,
        miniters=1,
        dynamic_ncols=True,
        smoothing=0.05,
        bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left{postfix}",
        **options,
    )
