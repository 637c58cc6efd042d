"""Import users' Python files, and the modules next to them."""

import ast
import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from nemo_rlhf.errors import UserError

# A sibling file named math.py or code.py must not replace the module that other libraries import.
RESERVED_NAMES = sys.stdlib_module_names | {"nemo_rlhf"}


class ImportScope:
    """The modules of `directories`, which are importable only inside `activate`.

    Two directories may each have a `helpers.py`, so neither can stay in `sys.modules`.
    """

    def __init__(self, directories: Sequence[Path]) -> None:
        self._search_path = [str(directory) for directory in directories]
        self._modules: dict[str, ModuleType] = {}
        self._local_names: set[str] = set()
        self._library_names = set(RESERVED_NAMES)

    @contextmanager
    def activate(self) -> Iterator[None]:
        shadowed = {name: sys.modules[name] for name in self._modules if name in sys.modules}
        sys.modules.update(self._modules)
        sys.meta_path.insert(0, self)
        sys.path.extend(self._search_path)  # multiprocessing passes sys.path to its workers, but not sys.meta_path
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            sys.path[:] = [entry for entry in sys.path if not any(entry is added for added in self._search_path)]
            names = [name for name in list(sys.modules) if name.partition(".")[0] in self._local_names]
            self._modules = {name: sys.modules.pop(name) for name in names}
            sys.modules.update(shadowed)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        """Resolve top-level modules for `sys.meta_path`, with the precedence that a script's directory has."""
        if path is not None or name in self._library_names:
            return None
        spec = PathFinder.find_spec(name, self._search_path)
        # A directory without __init__.py, such as wandb/, gives way to an installed package.
        if spec is None or (spec.origin is None and self._is_installed(name)):
            return None
        self._local_names.add(name)
        return spec

    def import_file(self, path: Path) -> ModuleType:
        name = ".".join(path.relative_to(_find_import_root(path)).with_suffix("").parts).removesuffix(".__init__")
        tree = _parse_file(path)
        self._check_name_conflicts(path)
        if any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(tree)):
            with self.activate():
                return importlib.import_module(name)

        name = path.stem
        if name not in self._local_names and (
            not name.isidentifier() or name in sys.modules or name in RESERVED_NAMES or self._is_installed(name)
        ):
            self._library_names.add(name)  # a file named math_verify.py may import the library math_verify
            name = f"user_{name.replace('.', '_')}"
        with self.activate():
            if name not in self._modules:
                spec = importlib.util.spec_from_file_location(name, path)
                assert spec and spec.loader
                module = importlib.util.module_from_spec(spec)
                self._local_names.add(name)
                sys.modules[name] = module
                try:
                    spec.loader.exec_module(module)
                except BaseException:
                    del sys.modules[name]
                    raise
            return sys.modules[name]

    def _is_installed(self, name: str) -> bool:
        spec = PathFinder.find_spec(name, [entry for entry in sys.path if entry not in self._search_path])
        return spec is not None and spec.origin is not None

    def _check_name_conflicts(self, path: Path) -> None:
        """Reject a sibling that `import` would silently skip, because a module of its name is already loaded."""
        for source in list(list_source_files(path).values())[1:]:
            module_path = source.parent if source.stem == "__init__" else source.with_suffix("")
            loaded_file = getattr(sys.modules.get(module_path.name), "__file__", None)
            is_top_level = module_path.parent == _find_import_root(path)
            if is_top_level and loaded_file and Path(loaded_file).resolve() != source.resolve():
                raise UserError(
                    f"{path} imports {module_path.name}, which is both {source} and the already loaded {loaded_file}. "
                    f"Rename {source}."
                )


def load_module(path: Path) -> tuple[ModuleType, ImportScope]:
    """Import the file at `path`. Its functions must be called inside the returned scope."""
    path = path.expanduser().resolve()
    scope = _get_scope(_get_search_directories(path))
    try:
        return scope.import_file(path), scope
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot load {path}: {error!r}") from error


def list_source_files(path: Path) -> dict[str, Path]:
    """List `path` and the sibling modules that it imports transitively, by their paths relative to the import root.

    The files are parsed and not executed, so imports inside functions count before they have run.
    """
    path = path.expanduser().resolve()
    directories = _get_search_directories(path)
    root = _find_import_root(path)
    files = [path]
    for file in files:
        for node in ast.walk(_parse_file(file)):
            for imported in _resolve_import(node, file, directories):
                if imported not in files and imported.is_relative_to(root):
                    files.append(imported)
    return {file.relative_to(root).as_posix(): file for file in files}


@functools.cache
def _get_scope(directories: tuple[Path, ...]) -> ImportScope:
    return ImportScope(directories)


def _find_import_root(path: Path) -> Path:
    """Return the directory of `path`, or the parent of its outermost package."""
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root


def _get_search_directories(path: Path) -> tuple[Path, ...]:
    return tuple(dict.fromkeys([path.parent, _find_import_root(path)]))


def _parse_file(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"Cannot load {path}: {error!r}") from error


def _resolve_import(node: ast.AST, importer: Path, directories: Sequence[Path]) -> Iterator[Path]:
    """Yield the files under `directories` that `node` executes, if it is an import."""
    is_relative = False
    match node:
        case ast.Import(names=aliases):
            module_names = [alias.name for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases, level=level):
            module_names = [f"{module}.{alias.name}" if module else alias.name for alias in aliases]
            if is_relative := level > 0:
                directories = importer.parents[level - 1 : level]
                module_names.append("__init__")
        case ast.Call(
            func=ast.Attribute(attr="import_module") | ast.Name(id="import_module"),
            args=[ast.Constant(value=str(module_name))],
        ):
            module_names = [module_name]
        case _:
            return
    for module_name in module_names:
        parts = module_name.split(".")
        if parts[0] in RESERVED_NAMES and not is_relative:
            continue
        for directory in directories:
            for length in range(1, len(parts) + 1):
                package = directory.joinpath(*parts[:length])
                yield from filter(Path.is_file, [package / "__init__.py", Path(f"{package}.py")])
