import importlib
import json
import os
import runpy
import shlex
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
from kernels import _rust as client

from tilewright.cli import main
from tilewright.hub import System, get_kernel, get_local_kernel, resolve
from tilewright.hub.builder.catalogue import FOLDER, all_kernels
from tilewright.hub.builder.sources import files_needed_by
from tilewright.hub.builder.targets import variant_names

from .builds import HERE, write


def compile_library(folder, source="", *flags):
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    command = [*compiler, "-shared", "-fPIC", "-xc++", "-", "-o", folder / "library.so", *flags]
    subprocess.run(command, input=source, text=True, check=True)
    return str(folder / "library.so")


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    """Arguments that give a library which needs nothing, and does nothing."""
    return ["--library", compile_library(tmp_path_factory.mktemp("portable"), "", "-nostdlib")]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    out = tmp_path_factory.mktemp("built")
    assert main(["build", "--local", "--out", str(out), *[f"{name}[cpu]" for name in all_kernels()]]) == 0
    return out


@pytest.mark.parametrize("name", all_kernels())
def test_each_kernel_exports_its_source_from_a_copy_of_its_own(built, name):
    kernel = get_local_kernel(built / name, "cpu")
    source = importlib.import_module("tilewright." + all_kernels()[name].source.replace("/", "."))
    assert kernel.__all__ == list(source.__all__)
    assert not [export for export in source.__all__ if str(getattr(kernel, export)).count(" 'tilewright.")]
    assert kernel._ops.add_op_namespace_prefix("op") == f"{kernel.__name__}::op"
    assert hasattr(getattr(torch.ops, kernel.__name__), "cpu_info")
    assert client.Build.open(FOLDER / name).general.backends


def test_a_build_computes_and_serves_older_clients(built):
    flash = get_local_kernel(built / "flash-attn2", "cpu")
    q, k, v = torch.randn(3, 1, 37, 2, 16)
    expected = torch.nn.functional.scaled_dot_product_attention(*[x.transpose(1, 2) for x in (q, k, v)], is_causal=True)
    torch.testing.assert_close(flash.flash_attn_func(q, k, v, causal=True), expected.transpose(1, 2))
    assert importlib.import_module(f"{flash.__name__}.bert_padding") is flash.bert_padding
    nested = runpy.run_path(str(built / "flash-attn2/build" / HERE / "flash_attn2/__init__.py"))
    assert nested["__getattr__"]("fwd") is flash.fwd


def test_every_variant_has_metadata_that_the_client_accepts(tmp_path, portable):
    assert main(["build", *portable, "--out", str(tmp_path), "flash-attn2", "paged-attention[cpu]"]) == 0
    folders = list(tmp_path.glob("*/build/*"))
    metadata = [client.Metadata.read_from_file(folder / "metadata.json") for folder in folders]
    assert len({entry.id for entry in metadata}) == len(folders) > 2
    for folder, entry in zip(folders, metadata, strict=True):
        entry.digest.validate(client.Digest.hash_variant(entry.digest.algorithm, folder))
        assert (entry.backend.archs is not None) == ("-cu1" in folder.name or "-rocm" in folder.name)


@pytest.mark.skipif(not variant_names("xpu", System.detect().cpu), reason="PyTorch has no XPU build for this CPU")
def test_only_xpu_variants_carry_the_sycl_drivers(tmp_path, portable):
    for name in ("library.so", "libtilewright_sycl.so.8"):
        shutil.copy(portable[1], tmp_path / name)
    assert main(["build", "--library", str(tmp_path / "library.so"), "--out", str(tmp_path), "relu[cpu,xpu]"]) == 0
    carriers = [path.parents[1].name for path in tmp_path.glob("relu/build/*/_tilewright/libtilewright_sycl.so.8")]
    assert sorted(carriers) == variant_names("xpu", "x86_64")


def test_building_again_gives_the_same_and_keeps_other_backends(tmp_path, portable):
    arguments = ["build", *portable, "--out", str(tmp_path)]
    assert main([*arguments, "flash-attn2[cpu,cuda]"]) == 0
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    (tmp_path / "flash-attn2/build" / HERE / "stale.py").touch()
    assert main([*arguments, "flash-attn2[cpu]"]) == 0
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("backend", "versions"),
    [
        ("cuda", ["12.6", "12.8", "12.9", "13.0", "13.4"]),
        ("rocm", ["7.0", "7.2", "7.14", "10.0", "10.3"]),
        ("xpu", ["2025.3", "2026.0", "2026.1"]),
    ],
)
def test_some_name_suits_every_torch(backend, versions):
    for version in versions:
        for release in ("2.10", "3.0"):
            system = System(torch=release, backend=backend, backend_version=version)
            assert resolve(variant_names(backend, "x86_64"), system)[0].accepted


def test_a_library_for_newer_systems_is_refused(tmp_path, capsys):
    source = '#include <filesystem>\nauto here() { return std::filesystem::current_path() / "x"; }'
    library = compile_library(tmp_path, source, "-std=c++17", "-Wl,-rpath,/opt/lib,--no-as-needed", "-lgomp")
    assert main(["build", "--library", library, "--out", str(tmp_path / "out")]) == 1
    message = capsys.readouterr().err
    assert all(part in message for part in ["past GLIBCXX_3.4.24", "needs libgomp.so.1", "searches /opt/lib"])
    assert main(["build", "--library", __file__, "--out", str(tmp_path / "out")]) == 1
    assert "is not a Linux shared library" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["flash-attn2", "flash_attn"], "did you mean `flash-attn2`?"),
        (["flash-attn2[metal]"], "has no metal backend"),
        (["flash-attn2[cpu"], "not of the form"),
        (["--local", "--upload", "me"], "not allowed with"),
        (["--branch", "x"], "need --upload"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, capsys, arguments, cause):
    with pytest.raises(SystemExit):
        main(["build", "--out", str(tmp_path / "out"), *arguments])
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_follows_imports_and_refuses_other_packages(tmp_path):
    sources = {"__init__.py": b"", "a/__init__.py": b"from ..b import c", "b/__init__.py": b"", "unused.py": b""}
    write(tmp_path, sources | {"b/c.py": b"import torch.nn, math"})
    assert list(map(str, files_needed_by("a", tmp_path))) == ["__init__.py", "a/__init__.py", "b/__init__.py", "b/c.py"]
    write(tmp_path, {"b/c.py": b"def f():\n    from numpy import pi"})
    with pytest.raises(ValueError, match=r"c\.py imports numpy"):
        files_needed_by("a", tmp_path)


def test_an_upload_replaces_its_variants_and_keeps_the_rest(hub, tmp_path, portable):
    kept = {"README.md": b"", "build/torch-universal/__init__.py": b""}
    hub.publish("me/flash-attn2", "main", {})
    hub.publish("me/flash-attn2", "v3", kept | {f"build/{HERE}/stale.py": b""})
    assert main(["build", *portable, "--out", str(tmp_path), "--upload", "me", "flash-attn2[cpu]"]) == 0
    root = tmp_path / "flash-attn2"
    written = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    assert hub.files("me/flash-attn2", "v3") == kept | written


def test_uploading_what_another_job_built(hub, tmp_path, portable, capsys, monkeypatch):
    assert main(["build", *portable, "--out", str(tmp_path), "flash-attn2[cpu]"]) == 0
    upload = ["build", "--out", str(tmp_path), "--skip-build", "--upload=me", "--branch=pr-1", "--", "flash-attn2"]
    planted = tmp_path / "flash-attn2/build" / HERE / "planted"
    for plant, cause in [(lambda: planted.symlink_to(__file__), "symbolic link"), (planted.touch, "not in the digest")]:
        plant()
        assert main(upload) == 1
        assert cause in capsys.readouterr().err
        planted.unlink()
    assert main([*upload, "paged-attention"]) == 1
    assert "paged-attention has no variants" in capsys.readouterr().err
    assert hub.requests == []

    hub.fail("POST", "repos/create", lambda response: replace(response, midway=lambda: True))
    assert main(upload) == 1
    assert "the Hub did not answer" in capsys.readouterr().err
    assert main(upload) == 0
    assert json.loads(hub.files("me/flash-attn2", "pr-1")[f"build/{HERE}/metadata.json"])["version"] == 3
    monkeypatch.setenv("HF_TOKEN", "hf_reader")
    assert main(upload) == 1
    assert "401" in capsys.readouterr().err


def test_a_real_build_survives_the_hub(hub, built):
    root = built / "paged-attention"
    files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    hub.page_size = 1000
    hub.publish("trusted/paged-attention", "v1", files)
    assert get_kernel("trusted/paged-attention", version=1, backend="cpu") is get_local_kernel(root, "cpu")
