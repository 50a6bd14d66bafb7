"""Fitting the notebooks' HTML into one page that reads on a phone too."""

from bs4 import BeautifulSoup, Tag
from markupsafe import Markup

# With more columns than these, a table's rows become cards: on a phone, and on any screen.
_FIT_A_PHONE, _FIT_A_PAGE = 3, 10
_PROSE_FROM = 30  # A cell this long is text, and is not aligned as a number.


def _fit_table(table: Tag) -> None:
    header, *others = table.select("thead tr") or [table.select("tr")[0]]
    names = [cell.get_text(strip=True) for cell in header.select("th")]
    for row in others:  # pandas gives the index's name a row of its own.
        row.decompose()
    body = [row.select("th, td") for row in table.select("tr") if row is not header]
    prose = {n for row in body for n, cell in enumerate(row) if len(cell.get_text()) > _PROSE_FROM}
    for cells in (header.select("th"), *body):
        for n, (name, cell) in enumerate(zip(names, cells, strict=False)):
            cell["data-label"] = name
            cell["class"] = "prose" if n in prose else ""
    is_wide = len(names) > _FIT_A_PHONE
    table.attrs = {"class": "cards" if len(names) > _FIT_A_PAGE else "wide" if is_wide else ""}


def fitted(html: str) -> Markup:
    """Label each table's cells with their column, and put headings one level down."""
    page = BeautifulSoup(html, "html.parser")
    for unwanted in page.select("style[scoped], a.anchor-link"):
        unwanted.decompose()
    for table in page.select("table:has(tr)"):
        _fit_table(table)
    for heading in page.select("h1, h2, h3"):
        heading.name, heading.attrs = f"h{int(heading.name[1]) + 1}", {}
    return Markup(str(page))


def first_heading(html: str) -> str:
    heading = BeautifulSoup(html, "html.parser").find("h2")
    return heading.get_text(strip=True) if heading else ""
