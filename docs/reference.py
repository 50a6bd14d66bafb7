"""Generate the manual's reference pages from the code.

Run `python docs/reference.py` to rewrite the committed pages. MkDocs also loads this file as a
hook, so the built site always shows the current code.
"""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import typer
from pydantic import BaseModel

import maskmill
from maskmill.api.inference import Predictor
from maskmill.cli import app
from maskmill.study.schema import Study
from maskmill.study.site import Site

DOCS = Path(__file__).resolve().parent
COMMAND = "python docs/reference.py"
PUBLIC_MODULES = (
    "maskmill",
    "maskmill.analysis",
    "maskmill.masking",
    "maskmill.objectives",
    "maskmill.models.api",
)
# A docstring points into the manual as docs/PAGE.md or docs/PAGE.md#ANCHOR.
POINTER = re.compile(r"docs/([\w-]+\.md)(?:#([\w-]+))?")
REQUIRED = object()


def headings(page: Path) -> dict[str, str]:
    """Return a page's headings by their anchors, with the title first."""
    prose = re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))
    return {anchor(heading): heading for heading in re.findall(r"(?m)^#+ (.*)", prose)}


def anchor(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def _link(pointer: re.Match[str]) -> str:
    page, section = pointer.groups()
    if section is None:
        return f"[{page}]({page})"
    # An unknown anchor stays in the link, where the tests and MkDocs report it.
    return f"[{headings(DOCS / page).get(section, section)}]({page}#{section})"


def _one_line(text: str) -> str:
    """Return text as Markdown on one line, with its pointers made into links."""
    return POINTER.sub(_link, " ".join(text.split()))


def _table(columns: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in (columns, *rows)]
    lines.insert(1, " | ".join(["---"] * len(columns)))
    return "\n".join(f"| {line} |" for line in lines)


def _yaml(value: object) -> str:
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_yaml, value))}]"
    return str(value) or '""'


def _choices(hint: Any) -> str:
    """Return a sentence that lists the values of a Literal type, or "" for any other type."""
    if get_origin(hint) is not Literal or len(get_args(hint)) < 2:
        return ""
    return f" Values: {', '.join(f'`{value}`' for value in get_args(hint))}."


@cache
def _definition(thing: Any) -> Any:
    """Return the syntax tree of a class or function.

    Types in it print the same on every Python version, unlike those of `inspect.signature`.
    """
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


# Study keys and site keys


class Key(NamedTuple):
    name: str
    hint: Any  # the field's type
    default: object
    meaning: str  # the docstring under the field, or "" if it has none


def _is_section(hint: Any) -> bool:
    is_class = isinstance(hint, type) and get_origin(hint) is None
    return is_class and (dataclasses.is_dataclass(hint) or issubclass(hint, BaseModel))


def _parts(hint: Any) -> Iterator[Any]:
    """Yield a type and all the types inside it."""
    yield hint
    for argument in get_args(hint):
        yield from _parts(argument)


def _meanings(section: type) -> dict[str, str]:
    """Return the docstring of each field. A field that only changes a default inherits it."""
    meanings = {}
    for base in reversed(section.__mro__):
        if not base.__module__.startswith("maskmill"):
            continue
        body = _definition(base).body
        for field, following in pairwise(body):
            text = getattr(following, "value", None) if isinstance(following, ast.Expr) else None
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Constant):
                meanings[ast.unparse(field.target)] = str(text.value)
    return meanings


def _defaults(section: type) -> dict[str, object]:
    if issubclass(section, BaseModel):
        return {
            name: REQUIRED if field.is_required() else field.get_default(call_default_factory=True)
            for name, field in section.model_fields.items()
        }
    assert dataclasses.is_dataclass(section)
    defaults: dict[str, object] = {}
    for field in dataclasses.fields(section):
        if field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
        else:
            defaults[field.name] = (
                REQUIRED if field.default is dataclasses.MISSING else field.default
            )
    return defaults


def keys_of(section: type) -> list[Key]:
    hints = get_type_hints(section)
    meanings = _meanings(section)
    return [
        Key(name, hints[name], default, meanings.get(name, ""))
        for name, default in _defaults(section).items()
    ]


def _subsection(path: str, key: Key) -> tuple[str, type] | None:
    """Return the dotted path and the class of the section that this key holds, if it holds one."""
    section = next(filter(_is_section, _parts(key.hint)), None)
    if section is None:
        return None
    suffix = ".NAME" if get_origin(key.hint) is dict else ""
    return f"{path}.{key.name}{suffix}".lstrip("."), section


def sections(section: type, path: str = "", meaning: str = "") -> Iterator[tuple[str, type, str]]:
    """Yield (dotted path, class, meaning) for a section and for all the sections inside it."""
    yield path, section, meaning
    for key in keys_of(section):
        inner = _subsection(path, key)
        if inner:
            yield from sections(inner[1], inner[0], key.meaning)


def _key_row(path: str, key: Key) -> tuple[str, ...]:
    inner = _subsection(path, key)
    name = f"[`{key.name}`](#{anchor(inner[0])})" if inner else f"`{key.name}`"
    if key.default is REQUIRED:
        default = "required"
    else:
        default = "" if _is_section(type(key.default)) else f"`{_yaml(key.default)}`"
    return name, default, _one_line(key.meaning) + _choices(key.hint)


def _key_table(path: str, section: type) -> str:
    return _table(("Key", "Default", "Meaning"), [_key_row(path, key) for key in keys_of(section)])


def study_keys() -> Iterator[str]:
    yield "# Study keys"
    yield (
        "These are all the keys of a study file. [Writing a study](studies.md) shows how to use "
        "them, and says which of them rename a run. `NAME` stands for a name of your choice. A "
        "file can also have `extends`, which names the study that it starts from."
    )
    first_path: dict[type, str] = {}
    for path, section, meaning in sections(Study):
        yield f"{'###' if '.' in path.removesuffix('.NAME') else '##'} {path or 'Top level'}"
        if meaning:
            yield _one_line(meaning)
        first = first_path.setdefault(section, path)
        if first == path:
            yield _key_table(path, section)
        else:
            yield f"It takes the same keys as [`{first}`](#{anchor(first)})."


def site_keys() -> Iterator[str]:
    yield "# Site keys"
    yield (
        "These are all the keys of the site file, `slurm/site.yaml`. None of them renames a run. "
        "[Running on a cluster](cluster.md) shows how to use them."
    )
    yield _key_table("", Site)


# Commands


def _commands(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield each public command with its full name. Of the workflow's steps, `train` is public."""
    for name, command in sorted(group.commands.items()):
        if hasattr(command, "commands"):
            yield from _commands(command, f"{prefix} {name}")
        elif name == "train" or not (command.hidden or command.rich_help_panel == "Workflow steps"):
            yield f"{prefix} {name}", command


def _usage(parameter: Any) -> str:
    """Return how a parameter is typed on the command line."""
    if parameter.param_type_name == "argument":
        name = parameter.name.upper() + ("..." if parameter.nargs == -1 else "")
        return name if parameter.required else f"[{name}]"
    flags = " / ".join([*parameter.opts, *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} VALUE"


def _parameter_row(parameter: Any, hint: Any) -> tuple[str, ...]:
    meaning = _one_line(parameter.help or "") + _choices(hint)
    if parameter.multiple:
        meaning += " It can be repeated."
    if parameter.required:
        default = "required"
    elif parameter.default is None or parameter.default is False:
        default = ""
    else:
        default = f"`{_yaml(parameter.default)}`"
    return f"`{_usage(parameter)}`", default, meaning.strip()


def commands() -> Iterator[str]:
    yield "# Commands"
    yield (
        "These are the public `maskmill` commands. Bad input makes a command exit with status 2. "
        "`maskmill --help` also lists the workflow's steps, which are internal. Studies themselves "
        "are run with `snakemake` or `./run`: see [Running a study](workflow.md)."
    )
    for name, command in _commands(typer.main.get_command(app), "maskmill"):
        shown = [parameter for parameter in command.params if not parameter.hidden]
        needed = [p for p in shown if p.required or p.param_type_name == "argument"]
        usage = [name, *map(_usage, needed)]
        if len(needed) < len(shown):
            usage.append("[OPTIONS]")
        if command.context_settings.get("allow_extra_args"):
            usage.append("[ARGUMENTS]...")
        yield f"## {name}"
        yield _one_line(command.help or "")
        yield f"```text\n{' '.join(usage)}\n```"
        if shown:
            hints = get_type_hints(inspect.unwrap(command.callback))
            rows = [_parameter_row(parameter, hints[parameter.name]) for parameter in shown]
            yield _table(("Argument", "Default", "Meaning"), rows)


# Python API


def _signature(node: ast.FunctionDef, name: str) -> str:
    """Return a function's signature, without `self`, and on several lines if it is long."""
    result = (
        "" if node.name == "__init__" or not node.returns else f" -> {ast.unparse(node.returns)}"
    )
    if any(ast.unparse(each).endswith("property") for each in node.decorator_list):
        return name + result.replace(" ->", ":")
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args)).replace("=", " = ")
    if len(name + arguments + result) <= 90:
        return f"{name}({arguments}){result}"
    lines = re.sub(r", (?=\*|\w+: )", ",\n    ", arguments)
    return f"{name}(\n    {lines},\n){result}"


def _paragraphs(docstring: str | None) -> Iterator[str]:
    """Yield a docstring's paragraphs. Lines of the form `argument: meaning` become a list."""
    for paragraph in (docstring or "").split("\n\n"):
        entries = re.split(r"(?m)^(?:- |(?=\w+(?:, \w+)*: ))", paragraph)
        if entries[0].strip():
            yield _one_line(entries[0])
        if entries[1:]:
            yield "\n".join(f"- {_one_line(entry)}" for entry in entries[1:])


def _function(node: ast.FunctionDef, name: str) -> Iterator[str]:
    yield f"```python\n{_signature(node, name)}\n```"
    yield from _paragraphs(ast.get_docstring(node))


def _class(kind: type) -> Iterator[str]:
    node = _definition(kind)
    methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
    declared = [_signature(each, node.name) for each in methods if each.name == "__init__"]
    for each in node.body:
        if isinstance(each, ast.AnnAssign) and not ast.unparse(each.target).startswith("_"):
            declared.append(ast.unparse(each))
    if declared:
        yield "\n".join(["```python", *declared, "```"])
    yield from _paragraphs(ast.get_docstring(node))
    for method in methods:
        if not method.name.startswith("_"):
            yield from _function(method, f"{node.name}.{method.name}")


def _public_name(name: str, thing: object) -> Iterator[str]:
    yield f"### {name}"
    if inspect.isclass(thing):
        yield from _class(thing)
    elif callable(thing):
        yield from _function(_definition(thing), name)
    elif inspect.ismodule(thing):
        yield from _paragraphs(f"A module. {inspect.getdoc(thing)}")
    elif isinstance(thing, dict | tuple):
        yield f"A {type(thing).__name__} of {', '.join(f'`{item}`' for item in thing)}."
    else:
        yield f"The constant `{thing!r}`."


def python_api() -> Iterator[str]:
    yield "# Python API"
    yield (
        "These are the public names of each public module. For worked examples, see "
        "[notebooks](notebooks.md), [comparing runs](statistics.md), "
        "[using a model](models.md) and [extending](extending.md)."
    )
    for module in map(importlib.import_module, PUBLIC_MODULES):
        yield f"## {module.__name__}"
        yield from _paragraphs(inspect.getdoc(module))
        for name in module.__all__:
            yield from _public_name(name, getattr(module, name))
        if module is maskmill:  # `load` returns one.
            yield from _public_name("Predictor", Predictor)


GENERATED = {
    "study-keys.md": study_keys,
    "site-keys.md": site_keys,
    "commands.md": commands,
    "python-api.md": python_api,
}


def render(name: str) -> str:
    """Return the Markdown of the reference page with this file name."""
    title, *blocks = filter(None, GENERATED[name]())
    notice = f"<!-- Generated from the code by `{COMMAND}`. Edit the code, not this page. -->"
    return "\n\n".join([title, notice, *blocks]) + "\n"


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """The MkDocs hook, which replaces a committed reference page with a fresh one."""
    name = page.file.src_uri
    return render(name) if name in GENERATED else markdown


if __name__ == "__main__":
    for page_name in GENERATED:
        (DOCS / page_name).write_text(render(page_name), encoding="utf-8")
        print(f"Wrote docs/{page_name}")
