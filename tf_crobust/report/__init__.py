"""Tables, figures and the HTML pages, from results alone."""

from tf_crobust.report.comparison import PRODUCTS, compare
from tf_crobust.report.page import write_page
from tf_crobust.report.summary import as_text
from tf_crobust.results import PAGE, Results

__all__ = ["PAGE", "PRODUCTS", "Results", "as_text", "compare", "write_page"]
