"""Imports a build whose files have been verified."""

import os
import platform
import sys
import threading
import zipimport
from importlib import machinery, util
from pathlib import Path
from types import CodeType, ModuleType

from .elf import needs_of, parse_version
from .integrity import files_of
from .metadata import FILE, Metadata

# The dependencies that a build may declare, with the module and the package of each.
_PYTHON_DEPENDENCIES = {
    "einops": ("einops", "einops"),
    "helion": ("helion", "helion"),
    "tvm-ffi": ("tvm_ffi", "apache-tvm-ffi"),
    "nvidia-cutlass-dsl": ("cutlass", "nvidia-cutlass-dsl"),
    "nki": ("nki", "nki"),
    "onednn": (None, "onednn-devel"),
}

# A kernel may load another while it is imported.
_lock = threading.RLock()
# A child must inherit neither a held lock nor a partly imported kernel.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _SourceLoader(machinery.SourceFileLoader):
    """No digest covers bytecode, so none is read or written."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def import_build(folder: Path, metadata: Metadata) -> ModuleType:
    """As `sys.modules[metadata.id]`, and only once, as defining its operators again would abort the process."""
    with _lock:
        if (module := sys.modules.get(metadata.id)) is not None:
            _check_is_same_build(module, metadata)
            return module
        _check_dependencies(metadata)
        _check_libc(folder)
        return _execute(folder.absolute(), metadata)


def _check_is_same_build(module: ModuleType, metadata: Metadata) -> None:
    places = [place for path in getattr(module, "__path__", ()) for place in (Path(path), Path(path).parent)]
    loaded = next((Metadata.read(place) for place in places if (place / FILE).is_file()), None)
    if loaded is None or (loaded.id, loaded.digest) != (metadata.id, metadata.digest):
        raise ImportError(f"{metadata.name} has the id {metadata.id}, under which another module is loaded: {module}")


def _check_dependencies(metadata: Metadata) -> None:
    if metadata.kernel_depends:
        raise ImportError(f"{metadata.name} gets other kernels from the `kernels` package, so only that can load it")
    for name in metadata.python_depends:
        if name not in _PYTHON_DEPENDENCIES:
            raise ValueError(f"{metadata.name} depends on {name!r}, which is not one of {list(_PYTHON_DEPENDENCIES)}")
        module, package = _PYTHON_DEPENDENCIES[name]
        if module and util.find_spec(module) is None:
            raise ImportError(f"{metadata.name} needs {name}: pip install {package}")


def _check_libc(folder: Path) -> None:
    libc, present = platform.libc_ver()
    for name, path in files_of(folder).items():
        if libc == "glibc" and name.endswith(".so"):
            needed = needs_of(path).versions.get("GLIBC", ())
            if needed > parse_version(present):
                raise ImportError(f"{path} needs glibc {'.'.join(map(str, needed))}, but this system has {present}")


def _execute(folder: Path, metadata: Metadata) -> ModuleType:
    for directory in {folder, *(parent for path in files_of(folder).values() for parent in path.parents)}:
        if directory.is_relative_to(folder):
            sys.path_importer_cache[str(directory)] = machinery.FileFinder(
                str(directory), (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES), (_SourceLoader, [".py"])
            )
    spec, code = _entry_point(folder, metadata)
    module = sys.modules[metadata.id] = util.module_from_spec(spec)
    # Submodules that a failed attempt finished importing stay, as they may have defined operators.
    for name, submodule in list(sys.modules.items()):
        if name.rpartition(".")[0] == metadata.id:
            setattr(module, name.rpartition(".")[2], submodule)
    try:
        exec(code, vars(module))
    except BaseException:
        sys.modules.pop(metadata.id, None)
        raise
    return module


def _entry_point(folder: Path, metadata: Metadata) -> tuple[machinery.ModuleSpec, CodeType]:
    if metadata.is_zipped:
        archive = str(folder / f"{metadata.id}.zip")
        spec = machinery.ModuleSpec(metadata.id, None, origin=f"{archive}/__init__.py", is_package=True)
        spec.submodule_search_locations, spec.has_location = [str(folder), archive], True
        return spec, zipimport.zipimporter(archive).get_code("__init__")
    for file in (folder / "__init__.py", folder / metadata.module_name / "__init__.py"):
        loader = _SourceLoader(metadata.id, str(file))
        if file.is_file() and (found := util.spec_from_file_location(metadata.id, file, loader=loader)):
            return found, loader.get_code(metadata.id)
    raise FileNotFoundError(f"{folder} has no __init__.py")
