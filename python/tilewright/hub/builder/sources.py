"""Finds the Python files that a kernel needs, by following imports."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parents[2]


def files_needed_by(source: str, package: Path = PACKAGE) -> list[Path]:
    """Relative to `package`. Raises ValueError if one imports more than PyTorch and the standard library."""
    found: set[Path] = set()
    waiting = list((package / source).rglob("*.py"))
    if not waiting:
        raise ValueError(f"{package / source} holds no Python files")
    while waiting:
        file = waiting.pop()
        if file in found or not file.is_file():
            continue
        found.add(file)
        waiting += [folder / "__init__.py" for folder in file.parents if folder.is_relative_to(package)]
        for module in _relative_imports(file):
            waiting += [module.with_name(f"{module.name}.py"), module / "__init__.py"]
    return sorted(file.relative_to(package) for file in found if file.is_relative_to(package))


def _relative_imports(file: Path) -> Iterator[Path]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            yield from [*[module] * bool(node.module), *(module / alias.name for alias in node.names)]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            for name in names:
                if name.partition(".")[0] not in {"torch", *sys.stdlib_module_names}:
                    raise ValueError(f"{file} imports {name}, which a Hub kernel cannot rely on")
