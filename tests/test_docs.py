import re
from dataclasses import fields

import nbformat
import pytest
from helpers import ROOT, STUDIES

from maskmill import settings
from maskmill.data.readers.detection import FORMATS
from maskmill.data.sources import SOURCES
from maskmill.study import schema
from maskmill.study.loading import load_study
from maskmill.study.notebooks import SHIPPED
from maskmill.study.site import Site

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("text", [text for page in PAGES for text in blocks(page, "yaml")])
def test_every_study_in_the_docs_is_valid(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text)
    (tmp_path / "mine.py").write_text(blocks(ROOT / "docs/extending.md", "python")[0])
    assert load_study(tmp_path / "mine.yaml", STUDIES).tasks


def test_every_key_and_source_is_documented():
    sections = (
        *(schema.DatasetSection, settings.TextSettings, settings.ImageSettings),
        *(settings.BackboneSettings, settings.ModelSettings, settings.PmiSettings),
        *(schema.PretrainSection, schema.TaskSection, schema.ComputeSection),
    )
    keys = {f.name for section in sections for f in fields(section)} | {*schema.Grid.model_fields}
    assert keys <= set(re.findall(r"(\w+)`", (ROOT / "docs/studies.md").read_text()))
    of_vilem = (schema.VilemSection, schema.VilemTaskSection, schema.RerankSection)
    for names, pages in (
        ([f.name for section in of_vilem for f in fields(section)], ("vilem", "studies")),
        (SOURCES, ("data", "own-data")),
        (FORMATS, ("own-data",)),
        (Site.model_fields, ("cluster",)),
        (SHIPPED, ("analysis",)),
    ):
        text = "".join((ROOT / f"docs/{page}.md").read_text() for page in pages)
        assert set(names) <= set(re.findall(r"`(\w+)`", text))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / file).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text(), re.MULTILINE)
            assert anchor in [
                heading.lower().replace(",", "").replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.name)
def test_notebooks_have_parameters_and_no_outputs(path):
    cells = nbformat.read(path, 4).cells
    assert sum("parameters" in cell.metadata.get("tags", ()) for cell in cells) == 1
    assert not any(cell.get("outputs") for cell in cells)
