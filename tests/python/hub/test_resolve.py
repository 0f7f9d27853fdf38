import json
import platform
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernels._internals import archs as client_archs
from kernels._internals import backends as client_backends
from kernels._internals import variants as client
from packaging.version import Version

from tilewright.cli import main
from tilewright.hub import System, resolve

from .builds import build, write

CUDA = System(torch="2.14.1+cu130", backend="cuda", backend_version="12.8", python="3.12.1")


def stable(*tags):
    return [f"torch-stable-abi210-{tag}-{platform.machine()}-linux" for tag in tags]


def accepted(*arguments, **options):
    return [decision.variant for decision in resolve(*arguments, **options) if decision.accepted]


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        ({"hip": "7.16.26333-abc", "rocm": "10.1.0"}, ["rocm101", "rocm100"]),
        ({"hip": "7.14.0", "rocm": "7.14.0"}, ["rocm714", "rocm72", "rocm71"]),
        ({"hip": "7.1.25424-4179531dcd"}, ["rocm71"]),
        ({"cuda": "12.8"}, ["cu128", "cu126"]),
        ({"cuda": "13.2"}, ["cu130"]),
        ({"xpu": "20250301"}, ["xpu20253"]),
        ({}, ["cpu"]),
    ],
)
def test_detects_the_backend_and_takes_older_minors(torch_built_for, versions, expected):
    torch_built_for(**versions)
    rocm = ["rocm71", "rocm100", "rocm714", "rocm102", "rocm101", "rocm72"]
    names = stable(*rocm, "cu126", "cu129", "cu128", "cu130", "xpu20252", "xpu20253", "cpu")
    decisions = resolve(names)
    assert [decision.variant for decision in decisions[: len(expected)]] == stable(*expected)
    assert [decision.accepted for decision in decisions] == [n < len(expected) for n in range(len(names))]
    assert accepted(names, System.detect("cpu")) == stable("cpu")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("torch213-cxx98-cu130-aarch64-darwin", "CPU (aarch64) does not match system CPU (x86_64)"),
        ("torch213-cxx98-cu130-x86_64-windows", "OS (windows) does not match system OS (linux)"),
        ("torch29-cxx98-cu130-x86_64-linux", "Torch version (2.9) does not match environment Torch version (2.14)"),
        ("torch214-cxx98-cu130-x86_64-linux", "Torch C++ ABI (cxx98) does not match environment Torch C++ ABI (cxx11)"),
        ("torch214-cu130-x86_64-linux", "CUDA version (13.0) is not compatible with system CUDA version (12.8)"),
        ("torch214-rocm714-x86_64-linux", "backend (rocm 7.14) does not match selected backend (cuda 12.8)"),
        ("torch-2.14-cpu-cpython-3.13-abi3-x86_64-linux", "Python version (3.13) is newer than system Python (3.12)"),
        ("tvm-ffi01-cu128-x86_64-linux", "tvm-ffi version (0.1) does not match environment tvm-ffi version (none)"),
        ("torch-stable-abi29-cu126-x86_64-linux", "compatible, preferred"),
        (".git", "not a variant name"),
    ],
)
def test_gives_the_first_reason(name, reason):
    assert [decision.reason for decision in resolve([name], CUDA)] == [reason]


def test_compares_torch_versions_as_numbers():
    (decision,) = resolve(["torch-stable-abi210-cpu-x86_64-linux"], System(torch="2.9.1"))
    assert decision.reason == "Torch stable ABI version (2.10) is too new for environment Torch version (2.9)"


def test_orders_by_preference():
    best_first = [
        "torch-stable-abi-2.12-cuda-12.6-cpython-3.9-abi3-x86_64-linux",
        "torch-stable-abi210-cu128-x86_64-linux",
        "torch-stable-abi210-cu126-x86_64-linux",
        "torch214-cu126-x86_64-linux",
        "torch214-cxx11-cu128-x86_64-linux",
        "tvm-ffi01-cu128-x86_64-linux",
        "torch-cuda",
        "torch-universal",
        "sdk",
    ]
    assert accepted(best_first[::-1], replace(CUDA, tvm_ffi="0.1.9")) == best_first


def test_the_card_can_rule_a_build_out(torch_built_for, monkeypatch):
    torch_built_for(hip="7.2.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName="gfx942:xnack-"))
    newer, older = stable("rocm72", "rocm71")
    first, second = resolve([newer, older], archs={newer: ["gfx90a", "gfx950"], older: ["gfx90a", "gfx942"]})
    assert (first.variant, first.accepted, second.accepted) == (older, True, False)
    assert second.reason == "GPU architectures (gfx90a, gfx950) do not cover system GPU (gfx942:xnack-)"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: resolve("torch-cuda"), TypeError, "names must be a list of strings"),
        (lambda: resolve([3]), TypeError, "names must be a list of strings"),
        (lambda: resolve([], System(torch="two")), ValueError, "torch must be a version"),
        (lambda: resolve([], System(backend="cuda")), ValueError, "needs a backend_version"),
        (lambda: resolve([], System(backend="vulkan")), ValueError, "backend must be cpu, cuda"),
        (lambda: resolve([], System(gpu="H100")), ValueError, "gpu must be a capability"),
        (lambda: System.detect("metal"), ValueError, "backend must be 'cpu'"),
    ],
)
def test_refuses_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


ODD_TEXT = st.lists(st.sampled_from(["torch", "-", "2", ".", " ", "\n", "\0", "\u2028", "\udcff", "é"])).map("".join)


@given(st.lists(ODD_TEXT, max_size=5), ODD_TEXT)
def test_any_text_gets_one_decision(names, arch):
    names = [*names, "torch-cuda"]
    decisions = resolve(names, replace(CUDA, gpu="9.0"), archs={"torch-cuda": ["7.5", arch]})
    assert sorted(decision.variant for decision in decisions) == sorted(names)


# The client splits an undotted ROCm tag before its last digit, but for 714. So no other has two digits of minor here.
VERSIONS = {
    "cuda": ["12.6", "12.8", "13.0"],
    "rocm": ["7.1", "7.2", "7.14", "10.0", "10.1"],
    "xpu": ["2025.3", "2026.0"],
    "cann": ["8.1", "8.2"],
}


@st.composite
def systems(draw):
    backend = draw(st.sampled_from([*VERSIONS, "cpu", "metal", "tpu"]))
    return System(
        torch=draw(st.sampled_from(["2.9", "2.10", "2.14"])),
        cxx11_abi=draw(st.sampled_from([True, False, None])),
        backend=backend,
        backend_version=draw(st.sampled_from(VERSIONS.get(backend, [""]))),
        python=draw(st.sampled_from(["3.10", "3.15"])),
        free_threaded=draw(st.sampled_from([False, False, False, True])),
        macos=draw(st.sampled_from(["", "15.5", "26.1"])),
        tvm_ffi=draw(st.sampled_from(["", "0.1"])),
        mlx=draw(st.booleans()),
    )


def random_name(random, system):
    """Mostly a near match for the system, and sometimes misspelt."""
    backend = random.choice([system.backend] * 5 + [*VERSIONS, "cpu", "neuron"])
    version = random.choice(VERSIONS.get(backend, [""]))
    framework = random.choice(["torch-", "torch-stable-abi-", "tvm-ffi-"])
    release = random.choice(["0.1", "0.2"] if framework == "tvm-ffi-" else ["2.9", "2.10", "2.14", system.torch])
    abi = random.choice(["", "-cxx11", "-cxx98"]) if framework == "torch-" else ""
    python = random.choice(["cpython-3.9-abi3", "cpython-3.12-abi3", "cpython-3.15-abi3t"])
    machine = random.choice(["x86_64-linux"] * 6 + ["aarch64-linux", "x86_64-windows"])
    dotted = f"{backend}-{version}".rstrip("-")
    undotted = backend.replace("cuda", "cu") + version.replace(".", "")
    name = random.choice(
        [f"{framework}{release}{abi}-{dotted}-{python}-{machine}"] * 4
        + [f"{framework[:-1]}{release.replace('.', '')}{abi}-{undotted}-{machine}"] * 4
        + [f"torch-{backend}", "torch-universal", f"mlx-{backend}", "sdk", f"sdk-{backend}"]
        + [f"sdk-{python}-{machine}", f"sdk-{dotted}-{python}-{machine}"]
    )
    at = random.randrange(len(name))
    return name[:at] + random.choice(["", "-", ".", "x"]) + name[at + 1 :] if random.random() < 0.2 else name


def client_decisions(variants, system):
    def version(text):
        return Version(text) if text else None

    parts = [system.backend, system.backend_version] if system.backend_version else [system.backend]
    return client._resolve_variant_for_system(
        variants,
        client_backends.parse_backend(parts, legacy=False),
        system.cpu,
        system.os,
        version(system.torch),
        system.cxx11_abi,
        version(system.tvm_ffi),
        version(system.macos),
        version(system.python),
        system.free_threaded,
        system.mlx,
    )[0]


@settings(max_examples=300)
@given(systems(), st.randoms(use_true_random=True))
def test_agrees_with_the_kernels_client(system, random):
    names = sorted({random_name(random, system) for _ in range(20)})
    parsed = {}
    for name in names:
        try:
            parsed[name] = client.parse_variant(name)
        except ValueError:
            assert not resolve([name], system)[0].well_formed, name
    # The client keeps ties in the order given, and we order them by name.
    name_of = {id(variant): name for name, variant in parsed.items()}
    theirs = [name_of[id(variant)] for variant in client_decisions(list(parsed.values()), system)]
    assert accepted(random.sample(names, len(names)), system) == theirs


@given(
    st.lists(st.from_regex(r"(7|8|9|10|12)\.[069](a|f)?(\+PTX)?|sm_90", fullmatch=True), min_size=1, max_size=3),
    st.sampled_from([(7, 5), (8, 0), (8, 6), (9, 0), (10, 3), (12, 0)]),
)
def test_agrees_with_the_client_on_cards(archs, card):
    (decision,) = resolve(["torch-cuda"], replace(CUDA, gpu="{}.{}".format(*card)), archs={"torch-cuda": archs})
    assert decision.accepted == client_archs._supports_cuda_capability(archs, card)


def test_the_command_explains_another_system(tmp_path, capsys):
    newer, older, other = stable("rocm101", "rocm100", "rocm714")
    write(tmp_path, build(newer, metadata={"backend": {"archs": ["gfx950"]}}) | build(older) | build(other))
    assert main(["variants", str(tmp_path), "--torch", "2.14", "--rocm", "10.1", "--gpu", "gfx942"]) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[1:]] == [
        f"yes {older} compatible, preferred",
        f"no {newer} GPU architectures (gfx950) do not cover system GPU (gfx942)",
        f"no {other} ROCm version (7.14) is not compatible with system ROCm version (10.1)",
    ]
    assert main(["variants", str(tmp_path), "--cuda", "13.0", "--json"]) == 1
    assert [decision["accepted"] for decision in json.loads(capsys.readouterr().out)["decisions"]] == [False] * 3


def test_the_command_takes_a_repositorys_newest_version(hub, capsys):
    for branch, variant in [("v2", "torch-cuda"), ("v10", "torch-universal"), ("main", "torch-rocm")]:
        hub.publish("unproven/tiny", branch, build(variant))
    assert main(["variants", "unproven/tiny"]) == 0
    assert "yes  torch-universal" in capsys.readouterr().out
    assert main(["variants", "unproven/tiny", "--version", "3"]) == 2
    assert "Versions there: 2, 10" in capsys.readouterr().err


def test_the_command_names_what_is_wrong(tmp_path, capsys, monkeypatch):
    assert main(["variants", str(tmp_path / "absent")]) == 2
    assert "absent is not a folder" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["variants", str(tmp_path), "--cuda", "new"])
    assert "must be a version such as 2.10, not 'new'" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "tilewright.hub.remote", None)
    assert main(["variants", "some/repository"]) == 2
    assert "pip install 'tilewright[hub]'" in capsys.readouterr().err
