import re
from dataclasses import fields

import nbformat
import pytest
from helpers import ROOT, STUDIES
from runs import copy_examples

from maskmill import settings
from maskmill.data.readers.detection import FORMATS
from maskmill.data.sources import SOURCES
from maskmill.models.vilem.settings import VilemSection, VilemTaskSection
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
    (copy_examples(tmp_path) / "mine.py").write_text(
        blocks(ROOT / "docs/extending.md", "python")[0]
    )
    assert load_study(tmp_path / "mine.yaml", STUDIES).tasks


def keys_in_tables(page):
    """The keys that start a table's row, each under the section that its row or table names."""
    found, heading = set(), ""
    for line in page.read_text().splitlines():
        first = re.findall(r"`([\w.]+)`", line.split("|")[1]) if line.startswith("|") else []
        if line.endswith("| Meaning |"):
            heading = f"{first[0]}." if first else "training." if "shared" in line else ""
            continue
        section = heading
        for key in first:  # In "`model.width`, `layers`", the second is the model's too.
            section = heading + key.rpartition(".")[0] + "." if "." in key else section
            found.add(section + key.rpartition(".")[2])
    return found


def test_every_key_has_a_row_under_its_own_section():
    documented = keys_in_tables(ROOT / "docs/studies.md")
    sections = {
        "datasets.NAME": schema.DatasetSection,
        "text": settings.TextSettings,
        "images": settings.ImageSettings,
        "images.backbone": settings.BackboneSettings,
        "model": schema.ModelSection,
        "pmi": settings.PmiSettings,
        "pretrain": schema.PretrainSection,
        "tasks.NAME": schema.TaskSection,
        "compute": schema.ComputeSection,
    }
    keys = {f"{name}.{field.name}" for name, kind in sections.items() for field in fields(kind)}
    keys |= {f"grid.{key}" for key in schema.Grid.model_fields}
    keys |= {f"analysis.{key}" for key in schema.Analysis.model_fields}
    keys |= set(schema.Study.model_fields) - {key.partition(".")[0] for key in keys}
    shared = {key.removeprefix("training.") for key in documented if key.startswith("training.")}
    documented |= {f"{section}.{key}" for section in ("pretrain", "tasks.NAME") for key in shared}
    assert keys - documented == set()


def test_the_manual_quotes_the_examples_as_they_are():
    quoted = [
        block for block in blocks(ROOT / "docs/extending.md", "python") if "# examples/" in block
    ]
    assert len(quoted) >= 4
    for block in quoted:
        name, _, code = block.removeprefix("# ").partition("\n")
        assert code in (ROOT / name).read_text()


def test_every_source_and_other_name_is_documented():
    of_vilem = (VilemSection, VilemTaskSection, schema.RerankSection)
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
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.name)
def test_notebooks_have_parameters_and_no_outputs(path):
    cells = nbformat.read(path, 4).cells
    assert sum("parameters" in cell.metadata.get("tags", ()) for cell in cells) == 1
    assert not any(cell.get("outputs") for cell in cells)
