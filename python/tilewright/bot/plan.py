"""Checks a command against the repository, and changes nothing."""

from dataclasses import dataclass
from posixpath import join, normpath

from . import settings
from .command import Command
from .host import Comment, Host, HostError, PullRequest
from .manifest import Manifest
from .reply import as_code
from .routing import Route, route
from .selection import describe_unknown

# Bounds the size of the state that a reply carries.
MOST_BUILDS = 60


class RefusalError(Exception):
    """Its message goes into the reply."""


@dataclass(frozen=True)
class Plan:
    pull: PullRequest
    commit: str
    settings: settings.Settings
    routes: list[Route]
    skipped: list[str]


def make_plan(host: Host, comment: Comment, command: Command) -> Plan:
    permission = host.permission_of(comment.author)
    if permission not in command.mode.permissions:
        needed = " or ".join(command.mode.permissions)
        raise RefusalError(f"`{command.name}` needs {needed} permission, and `{comment.author}` has `{permission}`.")
    try:
        options = settings.Settings.parse(host.read(settings.PATH, host.default_branch) or b"")
    except ValueError as error:
        raise RefusalError(f"`{settings.PATH}` cannot be read: {as_code(error)}") from error

    pull = host.pull_request(comment.pull_request)
    commit = _approved_commit(host, comment, command, pull)
    routes, skipped = _route_all(host, command, commit, options) if command.mode.builds else ([], [])
    return Plan(pull, commit, options, routes, skipped)


def _approved_commit(host: Host, comment: Comment, command: Command, pull: PullRequest) -> str:
    source = command.mode.source
    if source == "merge" and pull.base_branch != host.default_branch:
        raise RefusalError(f"this pull request does not target {as_code(host.default_branch)}.")
    if source == "merge" and not pull.is_open and not pull.merged_as:
        raise RefusalError("this pull request is closed.")

    commit = host.tip(host.default_branch) if source == "default branch" else pull.head
    if command.commit not in (None, commit):
        raise RefusalError(f"the head is `{commit}`, not `{command.commit}`.")
    if command.commit or source == "default branch" or pull.merged_as:
        return commit

    # The event does not say what the head was when the comment was written, and a push may have come since.
    advice = f"Review `{commit}`, then repeat the command with `--commit {commit}`."
    try:
        is_approved = pull.head_repository is not None and host.was_pushed_before(pull, comment.created_at)
    except HostError as error:
        raise RefusalError(f"the time of the last push cannot be read ({as_code(error)}). {advice}") from error
    if not is_approved:
        raise RefusalError(f"GitHub does not show that the head was pushed before this command. {advice}")
    return commit


def _route_all(host: Host, command: Command, commit: str, options: settings.Settings) -> tuple[list[Route], list[str]]:
    folder = normpath(options.kernels)
    known = host.folders(folder, commit)
    routes: list[Route] = []
    skipped: list[str] = []
    problems: list[str] = []
    for kernel, asked in command.kernels.items():
        path = normpath(join(folder, kernel, "build.toml"))
        content = host.read(path, commit) if kernel in known else None
        if content is None:
            # The pull request chose these names, and one of them may be repeated in the reply.
            others = [name for name in known if name != kernel and name.replace("-", "_").isidentifier()]
            problems.append(describe_unknown(kernel, others))
            continue
        try:
            manifest = Manifest.parse(content)
        except ValueError as error:
            problems.append(f"{as_code(path)} cannot be read: {as_code(error)}")
            continue
        found, notes = route(kernel, manifest.backends, asked, kernel in options.windows)
        routes += found
        skipped += notes

    if problems:
        raise RefusalError("\n".join(problems))
    if not routes:
        raise RefusalError(f"there is nothing to build: {'; '.join(skipped)}.")
    if len(routes) > MOST_BUILDS:
        raise RefusalError(f"one command starts at most {MOST_BUILDS} builds, and this one would start {len(routes)}.")
    return routes, skipped
