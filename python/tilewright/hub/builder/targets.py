"""The variant names under which the one binary is published."""

STABLE_ABI = "210"

# What PyTorch has shipped with since 2.10. Add a tag here when it ships with another.
_TAGS = {
    "cpu": ["cpu"],
    # A system accepts older minors, so the oldest of each major is enough.
    "cuda": ["cu126", "cu130"],
    # Older clients match exactly, and by HIP's version, which is 7.15 to 7.17 on ROCm 10.0 to 10.2.
    "rocm": [f"rocm{tag}" for tag in (70, 71, 72, 712, 713, 714, 715, 716, 717, 100, 101, 102)],
    # Every client matches these exactly.
    "xpu": ["xpu20253", "xpu20260", "xpu20261", "xpu20262"],
}
_BACKENDS_BY_CPU = {"x86_64": ("cpu", "cuda", "rocm", "xpu"), "aarch64": ("cpu", "cuda")}

# The cards for which the library compiles kernels.
ARCHS = {
    "cuda": ["8.0+PTX"],
    "rocm": [
        *["gfx90a", "gfx942", "gfx950"],
        *["gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"],
        *["gfx1200", "gfx1201"],
    ],
}


def variant_names(backend: str, cpu: str) -> list[str]:
    """None where PyTorch does not have the backend for that CPU."""
    tags = _TAGS[backend] if backend in _BACKENDS_BY_CPU.get(cpu, ()) else []
    return [f"torch-stable-abi{STABLE_ABI}-{tag}-{cpu}-linux" for tag in tags]


def all_variant_names(backends: frozenset[str]) -> list[str]:
    return [name for cpu in _BACKENDS_BY_CPU for backend in sorted(backends) for name in variant_names(backend, cpu)]
