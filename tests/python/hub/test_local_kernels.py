import importlib.util
import io
import json
import os
import platform
import py_compile
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tilewright._native import LIBRARY
from tilewright.hub import IntegrityError, get_kernel, get_local_kernel

from .builds import HERE, build, write


@pytest.mark.parametrize("part", [".", "build", f"build/{HERE}"])
def test_takes_a_repository_its_builds_or_one_variant(tmp_path, imports, part):
    write(tmp_path, build(algorithm="sha512") | build("torch-universal", answer=0) | {"src/notes.txt": b""})
    assert get_local_kernel(tmp_path / part).answer == 42
    assert not list(tmp_path.rglob("__pycache__"))


def test_a_named_variant_may_be_the_cpus_or_renamed_but_not_foreign(tmp_path, imports, torch_built_for):
    torch_built_for(cuda="13.0")
    write(tmp_path, build() | build("renamed", answer=1) | build("torch29-cu130-x86_64-linux"))
    assert get_local_kernel(tmp_path / "build" / HERE).answer == 42
    assert get_local_kernel(tmp_path / "build/renamed").answer == 1
    assert get_local_kernel(tmp_path, backend="cpu").answer == 42
    for folder in (tmp_path, tmp_path / "build/torch29-cu130-x86_64-linux"):
        with pytest.raises(FileNotFoundError, match=r"(?s)Cannot find a build variant.*torch29-cu130-x86_64-linux: "):
            get_local_kernel(folder)
    assert len(imports) == 2


def test_local_kernels_stand_in_for_repositories(tmp_path, imports, monkeypatch):
    monkeypatch.setenv("LOCAL_KERNELS", f"a/b=/nowhere:unproven/tiny={write(tmp_path, build())}")
    assert get_kernel("unproven/tiny", version=7).answer == 42
    monkeypatch.setenv("LOCAL_KERNELS", "unproven/tiny")
    with pytest.raises(ValueError, match="LOCAL_KERNELS must be of the form"):
        get_kernel("unproven/tiny", version=7)


def test_loads_the_nested_and_the_zipped_layout(tmp_path, imports):
    sources = {"__init__.py": b"from .inner import answer", "inner.py": b"answer = 5"}
    nested = build(files={f"tiny_kernel/{name}": data for name, data in sources.items()})
    assert get_local_kernel(write(tmp_path / "nested", nested)) is get_local_kernel(tmp_path / "nested")

    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for name, data in sources.items():
            writer.writestr(name, data)
    zipped = build(files={"_zipped.zip": archive.getvalue()}, metadata={"id": "_zipped", "build-layout": "zip"})
    assert get_local_kernel(write(tmp_path / "zipped", zipped)).answer == 5


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda folder: (folder / "parts/inner.py").write_text("answer = 43\n"), "parts/inner.py has changed"),
        (lambda folder: (folder / "parts/inner.py").unlink(), "parts/inner.py is missing"),
        (lambda folder: (folder / "parts/metadata.json").touch(), "parts/metadata.json is not in the digest"),
        (lambda folder: (folder / "linked").symlink_to(folder.parent), "linked is not in the digest"),
        (lambda folder: os.mkfifo(folder / "pipe"), "pipe is not in the digest"),
    ],
)
def test_an_altered_build_is_not_imported(tmp_path, imports, alter, message):
    alter(write(tmp_path, build()) / "build" / HERE)
    with pytest.raises(IntegrityError, match=message):
        get_local_kernel(tmp_path)
    assert imports == []


def test_planted_bytecode_is_not_run(tmp_path, imports):
    folder = write(tmp_path, build() | {"planted.py": b"answer = 'planted'"}) / "build" / HERE
    for source in (folder / "__init__.py", folder / "parts/inner.py"):
        unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
        py_compile.compile(
            tmp_path / "planted.py", importlib.util.cache_from_source(source), invalidation_mode=unchecked
        )
    py_compile.compile(tmp_path / "planted.py", folder / "parts/inner/__init__.pyc")
    assert get_local_kernel(tmp_path).answer == 42


def test_a_build_without_a_digest_loads_with_a_warning(tmp_path, imports):
    with pytest.warns(UserWarning, match="has no digest"):
        assert get_local_kernel(write(tmp_path, build(algorithm=None))).answer == 42


def digest(name, algorithm="sha256"):
    return {"digest": {"algorithm": algorithm, "files": {name: "AA=="}}}


@pytest.mark.parametrize(
    ("metadata", "error", "message"),
    [
        *[(digest(name), ValueError, "not a path inside") for name in ["../x", "/etc/x", "a/../../x", "..\\x", "C:x"]],
        (digest("x", "md5"), ValueError, "sha256 or sha512"),
        ({"name": "../outside"}, ValueError, "name must be lower-case"),
        ({"id": "../outside"}, ValueError, "id must be a Python identifier"),
        ({"id": None}, ValueError, r"metadata\.json is not valid: id is missing"),
        ({"version": "1"}, ValueError, "version must be of type int"),
        ({"backend": {"archs": [9]}}, ValueError, "archs must be a list of strings"),
        ({"id": "torch"}, ImportError, "another module is loaded"),
        ({"python-depends": ["requests"]}, ValueError, "depends on 'requests'"),
        ({"python-depends": ["nki"]}, ImportError, "pip install nki"),
        ({"kernel-depends": [{"repo-id": "a/b", "version": 1}]}, ImportError, "`kernels` package"),
    ],
)
def test_refuses_bad_metadata(tmp_path, imports, metadata, error, message):
    with pytest.raises(error, match=message):
        get_local_kernel(write(tmp_path, build(metadata=metadata)))
    assert imports == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reads_metadata_as_windows_saves_it(tmp_path, imports, encoding):
    file = write(tmp_path, build()) / "build" / HERE / "metadata.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=1), encoding=encoding, newline="\r\n")
    assert get_local_kernel(tmp_path).answer == 42


def test_a_library_for_a_newer_libc_is_refused(tmp_path, imports, monkeypatch):
    write(tmp_path, build(files={"__init__.py": b"raise SystemExit", "ops.so": LIBRARY.read_bytes()}))
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.9"))
    with pytest.raises(ImportError, match=r"ops\.so needs glibc 2\.\d\d, but this system has 2\.9"):
        get_local_kernel(tmp_path)


def test_a_build_is_imported_once(tmp_path, imports):
    slow = b"import sys, time\nsys.kernel_imports.append(__name__)\ntime.sleep(0.1)\nanswer = 42"
    files = build(files={"__init__.py": slow})
    copies = [write(tmp_path / name, files) for name in "abcd"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda folder: get_local_kernel(folder).answer, copies)) == [42] * 4
    assert len(imports) == 1
    with pytest.raises(ImportError, match="another module is loaded"):
        get_local_kernel(write(tmp_path / "other", build(metadata={"id": imports[0]})))


def test_a_failed_import_can_be_retried(tmp_path, imports, monkeypatch):
    files = {
        "__init__.py": b"from .operators import sys\nsys.device_is_ready\nanswer = operators.answer",
        "operators.py": b"import sys\nsys.kernel_imports.append(__name__)\nanswer = 42",
    }
    write(tmp_path, build(files=files))
    with pytest.raises(AttributeError, match="device_is_ready"):
        get_local_kernel(tmp_path)
    monkeypatch.setattr(sys, "device_is_ready", True, raising=False)
    kernel = get_local_kernel(tmp_path)
    assert (kernel.answer, len(imports)) == (42, 1)
    assert Path(kernel.__file__).is_relative_to(tmp_path)
