"""Turning a function or class from a notebook cell or a script into the code of a module.

The module has the definition, and whatever it uses of the notebook: imports, other definitions and
plain values. Each plug-in gets its own module, so editing one does not rename the runs of another.
"""

import ast
import builtins
import functools
import inspect
import linecache
import re
import symtable
import sys
import textwrap
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from maskmill.core.errors import InputError

MODULE_PREFIX = "cell_"
_LARGEST_VALUE = 1_000_000  # characters


def is_importable(thing: Any) -> bool:
    """Return whether another process can import this function or class by its name."""
    module = sys.modules.get(getattr(thing, "__module__", None) or "__main__")
    if module is None or module.__name__ == "__main__":
        return False
    return getattr(module, getattr(thing, "__name__", ""), None) is thing


def _functions(definition: Any) -> list[Any]:
    """Return the function itself, or the methods that a class's own source defines."""
    members = vars(definition).values() if inspect.isclass(definition) else [definition]
    unwrapped = (inspect.unwrap(getattr(member, "fget", member)) for member in members)
    return [
        function
        for function in unwrapped
        if inspect.isfunction(function) and linecache.getlines(function.__code__.co_filename)
        if function.__globals__.get("__name__") == definition.__module__
    ]


def _cells() -> list[str]:
    """Return the file names of the notebook's cells that have been run, the newest first."""
    return [name for name in reversed(linecache.cache) if re.search("ipykernel|ipython", name)]


def _class_source(definition: type) -> str:
    """Find a class in the notebook's cells, where `inspect` does not look before Python 3.13."""
    methods = _functions(definition)
    # Without a method to go by, the newest cell that defines a class of this name is taken.
    files = [methods[0].__code__.co_filename] if methods else _cells()
    for file in files:
        lines = linecache.getlines(file)
        with suppress(SyntaxError):
            for node in ast.walk(ast.parse("".join(lines))):
                if not isinstance(node, ast.ClassDef) or node.name != definition.__name__:
                    continue
                first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
                last = node.end_lineno or first
                if not methods or first <= methods[0].__code__.co_firstlineno <= last:
                    return "".join(lines[first - 1 : last])
    return inspect.getsource(definition)


def _source(definition: Any) -> str:
    name = getattr(definition, "__name__", "")
    if not name.isidentifier() or not name.isascii():
        raise InputError(
            f"{definition!r} cannot be saved as a plug-in. Define it with `def` or `class`, under "
            "a name in ASCII. Give a strategy's arguments in pretrain.strategy_options."
        )
    try:
        read = _class_source if inspect.isclass(definition) else inspect.getsource
        return textwrap.dedent(read(definition))
    except (OSError, TypeError):
        raise InputError(
            f"Python has no source code for {name}. Define it in a notebook cell or in a file."
        ) from None


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_global() and symbol.is_referenced():
            yield symbol.get_name()
    for child in table.get_children():
        yield from _global_names(child)


def _namespace(definition: Any) -> dict[str, Any]:
    """Return the values that the definition can see: its module's, and those it closes over."""
    module = sys.modules.get(definition.__module__)
    visible = dict(vars(module)) if module else {}
    for function in _functions(definition):
        visible |= function.__globals__
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            visible[name] = cell.cell_contents
    return visible


def _require_current_arguments(definition: Any, source: str, visible: dict[str, Any]) -> None:
    """Refuse a definition from earlier in a loop, if a call in its heading read a variable.

    That call was made when the `def` ran, as in `@scaled(scale)`, and cannot be made so again.
    """
    top: Any = ast.parse(source).body[0]
    defaults = (*top.args.defaults, *top.args.kw_defaults) if hasattr(top, "args") else ()
    heading = filter(None, (*top.decorator_list, *defaults))
    calls = [node for part in heading for node in ast.walk(part) if isinstance(node, ast.Call)]
    names = {node.id for call in calls for node in ast.walk(call) if isinstance(node, ast.Name)}
    for name in sorted(names & visible.keys()):
        is_variable = not (callable(visible[name]) or isinstance(visible[name], ModuleType))
        if is_variable and redefined(definition) is not definition:
            raise InputError(
                f"{definition.__name__} was defined with the value that {name} had then, which is "
                f"no longer known. Pass it as a plain default argument, as in `{name}={name}`."
            )


class _ModuleWriter:
    def __init__(self, plugin: str) -> None:
        self._plugin = plugin
        self._imports: set[str] = set()
        self._statements: list[str] = []
        self._bound: dict[str, Any] = {}

    def code(self) -> str:
        blocks = ["\n".join(sorted(self._imports)), *self._statements]
        return "\n\n\n".join(block.strip() for block in blocks if block) + "\n"

    def bind(self, name: str, value: Any) -> None:
        """Add the statements that give `name` this value, after those that they depend on."""
        if name in self._bound:
            if self._bound[name] is not value:
                raise InputError(
                    f"{self._plugin} uses two different things that are both named {name}. "
                    "Run its cells again, or rename one."
                )
            return
        self._bound[name] = value
        if isinstance(value, ModuleType):
            alias = "" if value.__name__ == name else f" as {name}"
            self._imports.add(f"import {value.__name__}{alias}")
        elif callable(value) and is_importable(value):
            alias = "" if value.__name__ == name else f" as {name}"
            self._imports.add(f"from {value.__module__} import {value.__name__}{alias}")
        elif inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value)):
            self._define(name, value)
        else:
            self._statements.append(f"{name} = {self._assignable(name, value)}")

    def _define(self, name: str, definition: Any) -> None:
        source = _source(definition)
        if name != definition.__name__:
            self.bind(definition.__name__, definition)
            self._statements.append(f"{name} = {definition.__name__}")
            return
        visible = _namespace(definition)
        source = self._with_true_defaults(definition, source, visible)
        for used in sorted(set(_global_names(symtable.symtable(source, name, "exec"))) - {name}):
            if used in visible and not used.startswith("__"):
                self.bind(used, visible[used])
            elif not hasattr(builtins, used):
                raise InputError(
                    f"{name} uses {used}, which is not defined. Run the cell that defines it."
                )
        _require_current_arguments(definition, source, visible)
        self._import_submodules(source, visible)
        self._set_module_values(definition, source, visible)
        self._statements.append(source)
        self._set_attributes(definition, source)

    def _with_true_defaults(self, definition: Any, source: str, visible: dict[str, Any]) -> str:
        """Write out each default argument whose expression would now give another value.

        Python computed it when the `def` ran. In `scale=scale`, a loop may have moved on since.
        """
        tree = ast.parse(source)
        top = tree.body[0]
        nodes = top.body if isinstance(top, ast.ClassDef) else [top]
        functions = {function.__name__: function for function in _functions(definition)}
        is_changed = False
        for node in nodes:
            if not isinstance(node, ast.FunctionDef) or node.name not in functions:
                continue
            function = functions[node.name]
            by_keyword = function.__kwdefaults__ or {}
            keyword_values = [by_keyword.get(each.arg) for each in node.args.kwonlyargs]
            written: Any
            for written, values in (
                (node.args.defaults, function.__defaults__ or ()),
                (node.args.kw_defaults, keyword_values),
            ):
                for n, value in enumerate(values[: len(written)]):
                    text = self._true_default(written[n], value, visible) if written[n] else None
                    if text:
                        written[n] = ast.parse(text, mode="eval").body
                        is_changed = True
        return ast.unparse(tree) if is_changed else source

    def _true_default(self, written: ast.expr, value: Any, visible: dict[str, Any]) -> str | None:
        """Return code for a default argument's `value`, or None if `written` still gives it."""
        text = ast.unparse(written)
        if isinstance(written, ast.Lambda) and not (value.__defaults__ or value.__kwdefaults__):
            return None
        if isinstance(value, functools.partial):
            self._imports.add("import functools")
            arguments = [self._argument(text, each, visible) for each in (value.func, *value.args)]
            for key, each in value.keywords.items():
                arguments.append(f"{key}={self._argument(text, each, visible)}")
            return f"functools.partial({', '.join(arguments)})"
        if any(isinstance(node, ast.Call) for node in ast.walk(written)):
            with suppress(TypeError):
                return self._expression(value)
            return None  # It makes an object, such as nn.GELU().
        with suppress(Exception):  # Its names may be gone, or hold anything.
            today = eval(text, dict(visible))
            if today is value or self._expression(today) == self._expression(value):
                return None
        return self._argument(text, value, visible)

    def _argument(self, text: str, value: Any, visible: dict[str, Any]) -> str:
        """Return code for a value that is part of the default argument `text`."""
        if callable(value) and hasattr(value, "__name__"):
            self.bind(value.__name__, value)
            visible[value.__name__] = value
            return value.__name__
        return self._assignable(text, value)

    def _set_attributes(self, definition: Any, source: str) -> None:
        """A later line may have set an attribute, as `mine.needs_pmi = False` does."""
        name = definition.__name__
        in_body: Container[str] = ()
        if inspect.isclass(definition):
            (body,) = (
                table
                for table in symtable.symtable(source, name, "exec").get_children()
                if isinstance(table, symtable.Class)
            )
            in_body = body.get_identifiers()
        for key, value in vars(definition).items():
            if key.startswith("_") or key == "cache_parameters":  # `lru_cache` sets that itself.
                continue
            try:
                self._statements.append(f"{name}.{key} = {self._assignable(key, value)}")
            except InputError:
                if key not in in_body:  # The class's own code makes its methods and the like.
                    raise

    def _set_module_values(self, definition: Any, source: str, visible: dict[str, Any]) -> None:
        """A cell may have set a value in a module, as `config.SCALE = 0.1` does."""
        files = [function.__code__.co_filename for function in _functions(definition)]
        typed = "".join(line for file in (*files, *_cells()) for line in linecache.getlines(file))
        for name, key in dict.fromkeys(re.findall(r"(?<![\w.])(\w+)\.(\w+)", source)):
            is_set = re.search(rf"(?<![\w.]){name}\.{key}\s*[-+*/]?=(?!=)", typed)
            if is_set and isinstance(visible.get(name), ModuleType) and hasattr(visible[name], key):
                value = self._assignable(f"{name}.{key}", getattr(visible[name], key))
                self._statements.append(f"{name}.{key} = {value}")

    def _import_submodules(self, source: str, visible: dict[str, Any]) -> None:
        """`import PIL.Image` binds only the name PIL, so `import PIL` would not be enough."""
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute):
                dotted = ast.unparse(node)
                top = dotted.partition(".")[0]
                if dotted in sys.modules and visible.get(top) is sys.modules.get(top):
                    self._imports.add(f"import {dotted}")

    def _assignable(self, name: str, value: Any) -> str:
        try:
            text = self._expression(value)
        except (TypeError, RecursionError):
            raise InputError(
                f"{self._plugin} uses {name}, of type {type(value).__name__}, which cannot be "
                "saved as code. Make it inside the function, or turn it into a list, a dict or an "
                "array."
            ) from None
        if len(text) > _LARGEST_VALUE:
            raise InputError(
                f"{self._plugin} uses {name}, which takes over {_LARGEST_VALUE:,} characters as "
                "code. Compute it inside the function, or read it there from a file."
            )
        return text

    def _expression(self, value: Any) -> str:
        """Return code for a plain value. Equal values give equal code, in any process."""
        kind = type(value)
        if kind is float and not np.isfinite(value):
            return f"float('{value}')"
        if value is None or kind in (bool, int, float, str, bytes, range):
            return repr(value)
        if kind is list:
            return f"[{', '.join(map(self._expression, value))}]"
        if kind is tuple:
            return f"({''.join(f'{self._expression(item)}, ' for item in value)})"
        if kind in (set, frozenset):
            return f"{kind.__name__}([{', '.join(sorted(map(self._expression, value)))}])"
        if kind is dict:
            pairs = (f"{self._expression(k)}: {self._expression(v)}" for k, v in value.items())
            return f"{{{', '.join(pairs)}}}"
        if kind.__module__ == "collections" and kind.__name__ in ("Counter", "OrderedDict"):
            self._imports.add("import collections")
            return f"collections.{kind.__name__}({self._expression(dict(value))})"
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
            self._imports.add("import numpy")
            array = f"numpy.array({self._expression(value.tolist())}, {value.dtype.str!r})"
            return array if isinstance(value, np.ndarray) else f"{array}[()]"
        if kind.__module__ == "torch" and kind.__name__ == "Tensor":
            self._imports.add("import torch")
            return f"torch.tensor({self._expression(value.tolist())}, dtype={value.dtype})"
        if kind is re.Pattern:
            self._imports.add("import re")
            return f"re.compile({value.pattern!r}, {value.flags})"
        if isinstance(value, Path):
            self._imports.add("import pathlib")
            return f"pathlib.Path({str(value.absolute())!r})"
        raise TypeError(kind)


def redefined(definition: Any) -> Any:
    """Return what the definition's name stands for now, which a later cell may have replaced."""
    now: Any = _namespace(definition).get(definition.__name__)
    is_definition = inspect.isclass(now) or inspect.isfunction(now)
    return now if is_definition and definition.__qualname__ == now.__qualname__ else definition


def module_code(definition: Any) -> str:
    """Return the code of a module that defines this function or class, and all that it uses."""
    _source(definition)  # It refuses a lambda or a partial, which have no name to bind.
    writer = _ModuleWriter(definition.__name__)
    writer.bind(definition.__name__, definition)
    return writer.code()
