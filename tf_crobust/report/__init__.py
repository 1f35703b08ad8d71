"""Tables, figures and the HTML pages, from results alone."""

from tf_crobust.report.comparison import PRODUCTS, compare
from tf_crobust.report.page import PAGE, write_page
from tf_crobust.report.tables import as_text, comparison_as_text

__all__ = ["PAGE", "PRODUCTS", "as_text", "compare", "comparison_as_text", "write_page"]
