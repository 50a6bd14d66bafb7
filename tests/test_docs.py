import ast
import re
from types import SimpleNamespace

import nbformat
import pytest
from helpers import ROOT, STUDIES
from runs import copy_examples

from docs import reference
from maskmill.core import files
from maskmill.data.readers.detection import FORMATS
from maskmill.data.sources import SOURCES
from maskmill.objectives.registry import OBJECTIVES
from maskmill.planning.inventory import is_shipped
from maskmill.study.loading import load_study
from maskmill.study.notebooks import SHIPPED
from maskmill.study.schema import Study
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


@pytest.mark.parametrize("top", [Study, Site])
def test_every_key_has_a_docstring_under_its_field(top):
    meanings = {
        f"{section.__name__}.{key.name}": key.meaning
        for _, section, _ in reference.sections(top)
        for key in reference.keys_of(section)
    }
    assert len(meanings) > 20
    assert [key for key, meaning in meanings.items() if not meaning] == []


def test_the_reference_shows_an_inherited_key_with_its_own_section_s_default():
    page = reference.render("study-keys.md")
    for path, default in (("pretrain", 4096), ("tasks.NAME", 256), ("vilem.pretrain", 2048)):
        section = page.partition(f"# {path}\n")[2].partition("\n#")[0]
        assert f"| `batch_size` | `{default}` | The number of examples" in section


@pytest.mark.parametrize("name", reference.GENERATED)
def test_the_committed_reference_is_what_the_generator_writes(name):
    committed = (ROOT / "docs" / name).read_text(encoding="utf-8")
    if committed != reference.render(name):
        pytest.fail(f"docs/{name} differs from the code. Run `{reference.COMMAND}`, and commit it.")


def test_the_manual_quotes_the_examples_as_they_are():
    quoted = [block for page in PAGES for block in blocks(page, "python") if "# examples/" in block]
    assert len(quoted) >= 4
    for block in quoted:
        name, _, code = block.removeprefix("# ").partition("\n")
        assert code in (ROOT / name).read_text()


@pytest.mark.parametrize(
    ("names", "pages"),
    [
        (SOURCES, ["data", "own-data"]),
        (FORMATS, ["own-data"]),
        (SHIPPED, ["analysis"]),
        (OBJECTIVES, ["losses"]),
        (files.FORMATS, ["development"]),
        ([path.stem for path in STUDIES.glob("*.yaml") if "-v1" not in path.stem], ["studies"]),
    ],
    ids=["sources", "data formats", "notebooks", "losses", "stored formats", "studies"],
)
def test_every_shipped_name_is_documented(names, pages):
    text = "".join((ROOT / f"docs/{page}.md").read_text() for page in pages)
    assert set(names) - set(re.findall(r"`([\w-]+)`", text)) == set()


def test_the_development_page_names_code_that_exists():
    text = (ROOT / "docs/development.md").read_text()
    named = re.findall(r"`([\w.]+)` \(`([\w/]+\.py)`\)", text)
    assert len(named) > 10
    for name, file in named:
        tree = ast.parse((ROOT / "src/maskmill" / file).read_text())
        # Classes and functions have a `name`, and variables have an `id`.
        defined = {getattr(node, "name", getattr(node, "id", None)) for node in ast.walk(tree)}
        assert set(name.split(".")) <= defined, f"{file} has no {name}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in reference.headings(target)


def test_pointers_from_the_code_into_the_manual_lead_somewhere():
    for folder in ("src", "workflow", "config", "slurm", "notebooks", "examples", "benchmarks"):
        for path in (ROOT / folder).rglob("*"):
            if path.suffix not in (".py", ".smk", ".yaml", ".ipynb"):
                continue
            for page, anchor in reference.POINTER.findall(path.read_text()):
                assert (ROOT / "docs" / page).exists(), path
                assert not anchor or anchor in reference.headings(ROOT / "docs" / page), path


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert {page.name for page in PAGES} - linked == {"README.md", "index.md"}


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.name)
def test_notebooks_have_parameters_and_no_outputs(path):
    cells = nbformat.read(path, 4).cells
    assert sum("parameters" in cell.metadata.get("tags", ()) for cell in cells) == 1
    assert not any(cell.get("outputs") for cell in cells)


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_notebook_is_listed_as_it_is_and_an_edited_one_is_not(tmp_path, name):
    """docs/development.md has the command that renews the list."""
    path = ROOT / f"notebooks/{name}.ipynb"
    assert is_shipped(SimpleNamespace(name=name, source=path))
    (tmp_path / "edited").write_text(path.read_text().replace("import", "import os,", 1))
    assert not is_shipped(SimpleNamespace(name=name, source=tmp_path / "edited"))
