"""Which workflows build a kernel's backends."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workflow:
    file: str
    name: str
    backends: frozenset[str] = frozenset()


LINUX = Workflow("build.yaml", "Build", frozenset({"cpu", "cuda", "rocm", "xpu"}))
MACOS = Workflow("build-mac.yaml", "Build (macOS)", frozenset({"metal"}))
WINDOWS = Workflow("build-windows.yaml", "Build (Windows)", frozenset({"cuda", "xpu"}))
AUDIT = Workflow("security-audit.yml", "Security audit")


@dataclass(frozen=True)
class Route:
    kernel: str
    workflow: Workflow
    backends: tuple[str, ...]
    is_partial: bool

    @property
    def status_context(self) -> str:
        """A run of some backends has a status of its own, so that it cannot hide a failure of the others."""
        return f"{self.workflow.name} / {self.kernel}" + (f" [{','.join(self.backends)}]" if self.is_partial else "")


def route(
    kernel: str, declared: frozenset[str], asked: frozenset[str] | None, on_windows: bool
) -> tuple[list[Route], list[str]]:
    """The routes, and a note on each backend that gets none."""
    wanted = declared if asked is None else declared & asked
    routes = [
        Route(kernel, workflow, tuple(sorted(backends)), backends != declared & workflow.backends)
        for workflow in (LINUX, MACOS, *[WINDOWS] * on_windows)
        if (backends := wanted & workflow.backends)
    ]
    notes = [f"`{kernel}` has no {backend} backend" for backend in sorted((asked or declared) - declared)]
    if wanted - LINUX.backends - MACOS.backends or not declared:
        notes.append(f"`{kernel}` has {'backends that no workflow builds' if declared else 'no backends'}")
    return routes, notes
