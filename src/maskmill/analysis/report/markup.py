"""Adapt the notebooks' HTML to the report, which must be readable on a phone too."""

import re

from bs4 import BeautifulSoup, Tag
from markupsafe import Markup, escape

# With more columns than these, a table's rows become cards: on a phone, and on any screen.
_MAX_COLUMNS_ON_PHONE = 3
_MAX_COLUMNS_ON_PAGE = 10
_MAX_OPEN_ROWS = 16
_MAX_NUMBER_LENGTH = 30  # A longer cell is prose, and is not aligned as a number.


def _fit_table(table: Tag) -> None:
    """Set the classes and labels that report.css uses to lay out a table."""
    header, *extra_headers = table.select("thead tr") or [table.select("tr")[0]]
    names = [cell.get_text(strip=True) for cell in header.select("th")]
    for row in extra_headers:  # pandas gives the index's name a row of its own.
        row.decompose()
    body = [row.select("th, td") for row in table.select("tr") if row is not header]
    prose_columns = set()
    for cells in body:
        for column, cell in enumerate(cells):
            if len(cell.get_text()) > _MAX_NUMBER_LENGTH:
                prose_columns.add(column)
    for cells in (header.select("th"), *body):
        for column, (name, cell) in enumerate(zip(names, cells, strict=False)):
            cell["data-label"] = name
            cell["class"] = "prose" if column in prose_columns else ""
    if len(names) > _MAX_COLUMNS_ON_PAGE:
        table.attrs = {"class": "cards"}
    elif len(names) > _MAX_COLUMNS_ON_PHONE:
        table.attrs = {"class": "wide"}
    else:
        table.attrs = {"class": ""}


def adapt_html(html: str) -> Markup:
    """Label each cell with its column, fold long tables, and put headings one level down."""
    page = BeautifulSoup(html, "html.parser")
    for unwanted in page.select("style[scoped], a.anchor-link"):
        unwanted.decompose()
    for table in page.select("table:has(tr)"):
        _fit_table(table)
        if (rows := len(table.select("tr")) - 1) > _MAX_OPEN_ROWS:
            summary = page.new_tag("summary", string=f"Show the table's {rows} rows")
            table.wrap(page.new_tag("details")).insert(0, summary)
    for heading in page.select("h1, h2, h3"):
        heading.name = f"h{int(heading.name[1]) + 1}"
        heading.attrs = {}
    return Markup(str(page))


def with_code(text: str) -> Markup:
    """Escape a plain text, and set as code what it has in backticks."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", escape(text)))


def first_heading(html: str) -> str:
    """Return a notebook's title, which `adapt_html` has made its first h2."""
    heading = BeautifulSoup(html, "html.parser").find("h2")
    return heading.get_text(strip=True) if heading else ""
