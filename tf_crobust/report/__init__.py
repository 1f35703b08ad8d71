"""Tables, figures and the HTML pages, from results alone."""

from tf_crobust.report.comparison import COMPARISON, PRODUCTS, compare
from tf_crobust.report.figures import overview
from tf_crobust.report.page import PAGE, as_html, write_page
from tf_crobust.report.tables import as_text, comparison_as_text

__all__ = [
    "COMPARISON",
    "PAGE",
    "PRODUCTS",
    "as_html",
    "as_text",
    "compare",
    "comparison_as_text",
    "overview",
    "write_page",
]
