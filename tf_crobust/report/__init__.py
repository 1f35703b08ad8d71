"""Tables, figures and the HTML pages, from results alone."""

from tf_crobust.report.comparison import PRODUCTS, compare
from tf_crobust.report.page import PAGE, write_page
from tf_crobust.report.public import Results
from tf_crobust.report.summary import as_text

__all__ = ["PAGE", "PRODUCTS", "Results", "as_text", "compare", "write_page"]
