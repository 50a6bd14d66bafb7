"""Loading a user's `module:name`: a strategy, an objective or a model family.

A plug-in's code, and that of the modules beside it that it imports, is part of a run's name. A job
runs that stored copy, so editing a file never changes a run that is queued or under way.
`plugin_inputs` covers all else that it uses.
"""

import ast
import builtins
import hashlib
import importlib.machinery
import importlib.util
import linecache
import pkgutil
import re
import sys
import traceback
import types
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path

from maskmill.core.errors import InputError, MaskmillError, suggest
from maskmill.core.file_use import INSTALLED, USER_FILES, WRITTEN, watching
from maskmill.core.unparsing import unparse

_NAME = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*:[A-Za-z_]\w*", re.ASCII)
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
CHECKSUM = "sha256:"  # A helper that is not copied has this and its checksum, in place of code.


def is_plugin(name: str) -> bool:
    """Return whether `name` has the form `module:name`."""
    return bool(_NAME.fullmatch(name))


def resolve(name: str) -> object:
    """Import the part of maskmill that `module:name` names. It is thus loaded only if used."""
    return pkgutil.resolve_name(name)


def bare_code(path: Path) -> str:
    """Return a module's code without its comments, docstrings and layout."""
    try:
        tree = ast.parse(path.read_bytes(), str(path))
    except (SyntaxError, ValueError) as error:
        number = getattr(error, "lineno", None)
        line = f", line {number}" if number else ""
        raise InputError(f"{path}{line}: {error.args[0]}. Fix it, and save it as UTF-8.") from None
    for node in ast.walk(tree):
        if isinstance(node, _DOCUMENTED) and ast.get_docstring(node, clean=False) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return unparse(tree)


@dataclass(frozen=True)
class Code:
    """The part of a plug-in that a recipe hashes. It has no path, so the files may move."""

    code: str
    helpers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Plugin:
    """A user's `module:name`, with a copy of the code that defines it."""

    name: str  # module:name
    code: str  # the module's code, as `bare_code` gives it
    file: str  # the path that the module was read from
    # The code of the user's modules that it imports, by their path from the root: "lib/util.py".
    # Then the checksums of any modules elsewhere, and of the files that it reads.
    helpers: dict[str, str] = field(default_factory=dict)
    # Where those with a checksum were found. This is not part of a run's name.
    paths: dict[str, str] = field(default_factory=dict, kw_only=True)

    def __str__(self) -> str:
        return self.name

    @property
    def hashed(self) -> Code:
        """The code that goes into a run's name."""
        return Code(self.code, self.helpers)

    @property
    def modules(self) -> dict[str, str]:
        """The helpers whose code is copied."""
        return {path: code for path, code in self.helpers.items() if not code.startswith(CHECKSUM)}

    @property
    def root(self) -> Path:
        """The folder from which the module is imported."""
        return _root(self.name.partition(":")[0], Path(self.file))

    def read_on_import(self) -> set[Path]:
        """Run the module if it can be run, and return the user's files that it read meanwhile."""
        written_before = set(WRITTEN)
        with suppress(InputError):
            self.load()
            if WRITTEN - written_before:
                # It may have cached a table, which every later start will read. So start again.
                WRITTEN.intersection_update(written_before)
                del _by_digest[_modules_of(self).digest]
                self.load()
        return _modules_of(self).read

    def load(self, name: str | None = None) -> object:
        """Run the module, once per process, and return the object that the plug-in names.

        With `name`, return that object of the same module instead.
        """
        module, _, default_name = self.name.partition(":")
        with user_errors(self.name):
            defined = vars(_modules_of(self).get(module))
        wanted = name or default_name
        if wanted not in defined:
            names = [
                key
                for key, value in defined.items()
                if not key.startswith("_") and not isinstance(value, types.ModuleType)
            ]
            raise InputError(f"{self.file}: does not define {wanted}. {suggest(wanted, names)}")
        return defined[wanted]


def _module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _root(module: str, file: Path) -> Path:
    """Return the folder from which `module` is imported."""
    depth = module.count(".")
    if file.name == "__init__.py":
        depth += 1
    return file.parents[depth]


def file_of(module: str, root: Path) -> Path | None:
    """Return the file under `root` that defines `module`, if there is one."""
    stem = module.replace(".", "/")
    for path in (root / f"{stem}.py", root / stem / "__init__.py"):
        if path.is_file():
            return path
    return None


def imported_names(code: str, package: str) -> Iterator[str]:
    """Yield every module that the code may import, at any depth, with its parent packages."""
    for node in ast.walk(ast.parse(code)):
        names: list[str] = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{base}.{alias.name}" for alias in node.names]
        for name in names:
            parts = name.split(".")
            yield from (".".join(parts[:n]) for n in range(1, len(parts) + 1))


def _is_user_module(top: str, plugin_top: str, root: Path) -> bool:
    """Return whether the top-level module `top` is the user's own, and not a library.

    If an installed library has the same name, an import would find the library first.
    """
    if top == plugin_top:
        return True
    if top == "maskmill" or top in sys.stdlib_module_names or root.name in INSTALLED:
        return False
    libraries = [folder for folder in sys.path if Path(folder).name in INSTALLED]
    return importlib.machinery.PathFinder.find_spec(top, libraries) is None


def _helpers(module: str, file: Path) -> dict[str, str]:
    """Return the code of every user module that `module` imports, directly or not.

    The keys are paths from the folder that `module` is imported from.
    """
    root = _root(module, file)
    code_by_path = {file: bare_code(file)}
    pending = [file]
    while pending:
        path = pending.pop()
        package = ".".join(path.relative_to(root).parent.parts)
        for name in imported_names(code_by_path[path], package):
            helper = file_of(name, root)
            if (
                helper
                and helper not in code_by_path
                and _is_user_module(name.partition(".")[0], module.partition(".")[0], root)
            ):
                code_by_path[helper] = bare_code(helper)
                pending.append(helper)
    del code_by_path[file]
    return {path.relative_to(root).as_posix(): code_by_path[path] for path in sorted(code_by_path)}


def user_modules(code: str) -> dict[str, str]:
    """Return the user's modules on `sys.path` that `code` imports, as `_helpers` gives them."""
    roots = [Path(folder).absolute() for folder in sys.path]
    modules = {}
    for name in imported_names(code, ""):
        root = next((root for root in roots if file_of(name, root)), None)
        file = file_of(name, root) if root else None
        if root and file and _is_user_module(name.partition(".")[0], "", root):
            modules[file.relative_to(root).as_posix()] = bare_code(file)
            modules |= _helpers(name, file)
    return modules


def read_plugin(name: str, file: Path) -> Plugin:
    """Read the plug-in `name` from `file`, with the user's modules that it imports."""
    file = file.absolute()
    return Plugin(name, bare_code(file), str(file), _helpers(name.partition(":")[0], file))


def find_plugin(name: str, folders: Sequence[Path]) -> Plugin:
    """Read a plug-in whose module is a file in one of `folders`, or else is installed."""
    module = name.partition(":")[0]
    file = next(filter(None, (file_of(module, folder) for folder in folders)), None)
    if not file and not module.endswith(".py"):
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(module)
            if spec and spec.origin:
                file = Path(spec.origin)
    if not file and module.endswith(".py"):
        raise InputError(f"{name}: leave out `.py`, as in {name.replace('.py:', ':')}.")
    if not file or file.suffix != ".py":
        searched = " or ".join(dict.fromkeys(str(folder.absolute()) for folder in folders))
        raise InputError(
            f"{name}: there is no {module.replace('.', '/')}.py in {searched}, and no such module "
            "is installed. Put the file there."
        )
    return read_plugin(name, file)


class _Modules:
    """A plug-in's modules, run from their stored code.

    They import each other through this object and not through `sys.modules`, so two versions of a
    helper can be in use in one process.
    """

    def __init__(self, plugin: Plugin, digest: str) -> None:
        module = plugin.name.partition(":")[0]
        root = plugin.root
        self.digest = digest
        self._sources = {_module_name(p): (root / p, code) for p, code in plugin.modules.items()}
        self._sources[module] = (Path(plugin.file), plugin.code)
        self.read: set[Path] = set()  # the user's files that the modules read as they ran
        self._loaded: dict[str, types.ModuleType] = {}
        if str(root) not in sys.path:  # For a compiled module beside the plug-in.
            sys.path.append(str(root))

    def _has(self, name: str) -> bool:
        """Return whether `name` is a stored module, or a package that contains one."""
        return any(known == name or known.startswith(f"{name}.") for known in self._sources)

    def get(self, name: str) -> types.ModuleType:
        """Return the module `name`, running its code on first use."""
        if name not in self._loaded:
            module = types.ModuleType(f"{name}_{self.digest}")
            self._loaded[name] = module
            try:
                if name in self._sources:  # A folder without an __init__.py has no code.
                    self._run(module, name, *self._sources[name])
            except BaseException:
                del self._loaded[name]
                raise
        return self._loaded[name]

    def _run(self, module: types.ModuleType, name: str, file: Path, code: str) -> None:
        """Execute the stored `code` in `module`, with its imports going through `_import`."""
        source: str | bytes = code
        filename = f"{file} (as it was when the run was named)"
        with suppress(OSError, InputError):
            if bare_code(file) == code:  # Errors then have the file's own line numbers.
                source = file.read_bytes()
                filename = str(file)
        if source is code:
            linecache.cache[filename] = (len(code), None, code.splitlines(keepends=True), filename)
        USER_FILES.add(filename)
        module.__file__ = str(file)
        module.__package__ = name if file.name == "__init__.py" else name.rpartition(".")[0]
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        sys.modules[module.__name__] = module  # dataclasses and pickle look for it there.
        # A command's own output may be JSON.
        with redirect_stdout(sys.stderr), watching(self.read.add):
            exec(compile(source, filename, "exec"), vars(module))

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> types.ModuleType:
        """Stand in for `__import__`: serve stored modules, and pass on all other imports."""
        package = str((globals or {}).get("__package__") or "")
        parts = importlib.util.resolve_name("." * level + name, package).split(".")
        absolute = ".".join(parts)
        if not self._has(absolute):
            return builtins.__import__(absolute, fromlist=fromlist or ())
        top = self.get(parts[0])
        module = top
        for n in range(1, len(parts)):
            child = self.get(".".join(parts[: n + 1]))
            vars(module).setdefault(parts[n], child)
            module = child
        for item in fromlist or ():
            if item != "*" and not hasattr(module, item):
                if self._has(f"{absolute}.{item}"):
                    setattr(module, item, self.get(f"{absolute}.{item}"))
                else:  # A compiled module, or one that the run's spec has no copy of.
                    with suppress(ModuleNotFoundError):
                        setattr(module, item, importlib.import_module(f"{absolute}.{item}"))
        return module if fromlist else top


_by_digest: dict[str, _Modules] = {}


def _modules_of(plugin: Plugin) -> _Modules:
    content = repr((plugin.file, plugin.code, plugin.helpers))
    digest = hashlib.sha256(content.encode()).hexdigest()[:10]
    if digest not in _by_digest:
        _by_digest[digest] = _Modules(plugin, digest)
    return _by_digest[digest]


@contextmanager
def user_errors(name: str = "your code") -> Iterator[None]:
    """Turn an exception from a plug-in into an InputError that lists the user's own frames.

    An exception that passed through none of the user's code is raised unchanged.
    """
    try:
        yield
    except Exception as error:  # A user's code may raise anything.
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename in USER_FILES
        ]
        if not frames:
            raise
        kind = "" if isinstance(error, MaskmillError) else f"{type(error).__name__}: "
        trace = "".join(
            f"\n  {frame.filename}, line {frame.lineno}, in {frame.name}\n    {frame.line}"
            for frame in frames[-10:]
        )
        raise InputError(
            f"{frames[-1].filename}, line {frames[-1].lineno}: {name} raised {kind}"
            f"{str(error).rstrip('.')}. Your lines that led there:{trace}"
        ) from None
