"""`cr.Results`: the stored record, with the methods that need this package."""

from matplotlib.figure import Figure

from tf_crobust import results
from tf_crobust.report.figures import overview
from tf_crobust.report.page import PAGE, as_html, write_page
from tf_crobust.report.summary import as_text
from tf_crobust.store import files
from tf_crobust.store.ownership import OwnedFolder


class Results(results.Results):
    """What an evaluation found, ready to print, plot and save.

    print(results.summary())
    results.robust_accuracy["composition"]
    """

    def _repr_html_(self) -> str:
        return as_html(self)

    def summary(self) -> str:
        """The tables and warnings that `crobust evaluate` prints."""
        return as_text(self)

    def plot(self) -> Figure:
        """A Matplotlib figure with a bar for each threat, and any curves."""
        return overview(self)

    def save(self, folder: files.PathLike, page: bool = True) -> None:
        """Writes the results and their page. A folder that holds other results is refused."""
        if page:
            OwnedFolder(folder).refuse_foreign(PAGE)
        super().save(folder)
        if page:
            write_page({self.model_name: self}, files.join(folder, PAGE))
