"""Chooses one of a kernel's builds."""

from dataclasses import replace
from pathlib import Path
from typing import Protocol

from .metadata import Metadata
from .variants import Decision, System, resolve


class Source(Protocol):
    """A folder, or a commit on the Hub."""

    is_one_variant: bool

    def variants(self) -> list[str]: ...

    def metadata(self, variant: str) -> Metadata: ...

    def install(self, variant: str, metadata: Metadata) -> Path:
        """The variant's folder, whole and verified."""


def target_system(backend: str | None, check_arch: bool) -> System:
    system = System.detect(backend)
    return system if check_arch else replace(system, gpu="")


def decide(source: Source, system: System) -> list[Decision]:
    """Reads the metadata only of builds that nothing but the card could rule out."""
    names = source.variants()
    candidates = [decision.variant for decision in resolve(names, system) if decision.accepted and system.gpu]
    return resolve(names, system, archs={name: source.metadata(name).archs for name in candidates})


def choose(source: Source, system: System) -> tuple[str, Metadata]:
    decisions = decide(source, system)
    chosen = [decision.variant for decision in decisions if decision.accepted]
    if not chosen and source.is_one_variant:
        # The caller has named this very build. It may be the CPU's, or in a folder whose name says nothing.
        as_cpu = decide(source, System.detect("cpu"))
        chosen = [decision.variant for decision in as_cpu if decision.accepted or not decision.well_formed]
    if not chosen:
        reasons = "\n".join(map(str, decisions)) or "There are no builds."
        raise FileNotFoundError(f"Cannot find a build variant for this system in {source}:\n\n{reasons}")
    return chosen[0], source.metadata(chosen[0])
