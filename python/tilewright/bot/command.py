"""The grammar of a comment, and what each command means."""

import re
from dataclasses import dataclass
from typing import Literal

from .selection import Selection, parse_selection

TRIGGER = "/kernel-bot"
LONGEST = 1024
WRITE_PERMISSIONS = ("write", "admin")


@dataclass(frozen=True)
class Mode:
    title: str
    source: Literal["pull request", "merge", "default branch"] = "pull request"
    builds: bool = True
    audits: bool = False
    upload: Literal["staging", "release"] | None = None
    permissions: tuple[str, ...] = WRITE_PERMISSIONS


MODES = {
    "build": Mode("build only"),
    "security": Mode("security audit only", builds=False, audits=True),
    "security-and-build": Mode("security audit + build", audits=True),
    "build-and-stage": Mode("build and stage", upload="staging"),
    "merge-and-upload": Mode("merge, build and upload", "merge", upload="release"),
    "release": Mode("release (linux + mac + windows)", "default branch", upload="release", permissions=("admin",)),
}

USAGE = f"{TRIGGER} <{'|'.join(MODES)}> <kernel>[[<backend>,...]] ... [--commit <sha>] [--branch <name>]"


@dataclass(frozen=True)
class Command:
    name: str
    kernels: Selection
    commit: str | None = None
    branch: str | None = None

    @property
    def mode(self) -> Mode:
        return MODES[self.name]


def is_addressed_to_bot(comment: str) -> bool:
    return comment.split(maxsplit=1)[:1] == [TRIGGER]


def parse_command(comment: str) -> Command:
    """Raises ValueError, whose message repeats only text that has passed the check on characters."""
    text = comment.strip()
    if len(text) > LONGEST:
        raise ValueError(f"a command has at most {LONGEST} characters, and this one has {len(text)}")
    if stray := re.search(r"[^ A-Za-z0-9_./,\[\]-]", text):
        what = "a second line" if stray[0] in "\r\n" else f"the character U+{ord(stray[0]):04X}"
        raise ValueError(f"a command cannot contain {what}")
    words = text.split()[1:]
    if not words or words[0] not in MODES:
        raise ValueError(f"`{words[0]}` is not a command" if words else "the command is missing")

    name, *words = words
    branch = _take_option(words, "--branch")
    commit = _take_option(words, "--commit")
    if branch is not None and not _is_branch(branch):
        raise ValueError(f"`{branch}` is not a branch name")
    if commit is not None and not re.fullmatch(r"[0-9a-f]{40}", commit):
        raise ValueError("`--commit` takes all 40 digits of a commit")
    if option := next((word for word in words if word.startswith("-")), None):
        raise ValueError(f"`{option}` is out of place: only `--commit <sha>`, then `--branch <name>`, may come last")
    if MODES[name].builds and not words:
        raise ValueError(f"`{name}` needs at least one kernel")
    return Command(name, parse_selection(words), commit, branch)


def _take_option(words: list[str], option: str) -> str | None:
    if len(words) < 2 or words[-2] != option:
        return None
    value = words[-1]
    del words[-2:]
    return value


def _is_branch(name: str) -> bool:
    """Git's rules, of which the first also keeps a branch from passing for an option."""
    parts_are_valid = all(re.fullmatch(r"\w[\w.-]*", part) and not part.endswith(".lock") for part in name.split("/"))
    return parts_are_valid and ".." not in name and not name.endswith(".")
