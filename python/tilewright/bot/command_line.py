"""Answer a /kernel-bot comment on a pull request, and keep the reply up to date with its builds."""

import argparse
import os
import sys
import zlib
from itertools import pairwise
from pathlib import Path

from .command import WRITE_PERMISSIONS, is_addressed_to_bot
from .event import Event, read_event
from .host import Comment, Host, HostError
from .rehearsal import Rehearsal
from .reply import Reply


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--event", type=Path, default=os.environ.get("GITHUB_EVENT_PATH"), help="default: $GITHUB_EVENT_PATH")
    add("--minutes", type=float, default=330, help="how long to follow the builds (default: 330; a job may last 360)")
    add("--continue-in", metavar="WORKFLOW", help="the workflow to dispatch if builds outlast those minutes")
    add("--dry-run", action="store_true", help="print the reply, and send nothing; reads a checkout instead of GitHub")
    add = parser.add_argument_group("for --dry-run").add_argument
    add("--comment", metavar="TEXT", help="instead of an event")
    add("--checkout", type=Path, default=Path(), metavar="DIR", help="the kernel repository (default: here)")
    add("--permission", default="admin", choices=["read", "write", "admin"], help="the author's (default: admin)")


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if the request failed. A build that fails is reported in the reply, and is no failure of the bot."""
    event = _event(arguments)
    if event.ignored_because:
        return _report_ignored(event.ignored_because)
    host = (_create_dry_run_host if arguments.dry_run else _create_github_host)(event, arguments)
    try:
        if not _is_author_authorized(host, event):
            return _report_ignored("its author has no write permission")
        reply, is_on_show = _serve(host, event, arguments)
    except HostError as error:
        print(f"bot: {error}", file=sys.stderr)
        return 1
    print(reply.text())
    return 0 if is_on_show and not reply.failure else 1


def _is_author_authorized(host: Host, event: Event) -> bool:
    """Replying to any other author, even with a refusal, would let every GitHub user make the bot post."""
    if event.comment is None or event.is_public_member:
        return True
    return host.permission_of(event.comment.author) in WRITE_PERMISSIONS


def _report_ignored(reason: str) -> int:
    print(f"The comment is ignored: {reason}.")
    return 0


def _event(arguments: argparse.Namespace) -> Event:
    if arguments.comment is not None:
        if not arguments.dry_run or not is_addressed_to_bot(arguments.comment):
            raise argparse.ArgumentError(None, "--comment needs --dry-run, and text that starts with /kernel-bot")
        return Event("", "main", Comment(0, 1, "you", arguments.comment, ""))
    if arguments.event is None:
        raise argparse.ArgumentError(None, "give --event, or set GITHUB_EVENT_PATH")
    try:
        return read_event(arguments.event)
    except (OSError, ValueError) as error:
        raise argparse.ArgumentError(None, f"--event {arguments.event} cannot be read: {error}") from error


def _create_dry_run_host(event: Event, arguments: argparse.Namespace) -> Host:
    if event.comment is None:
        raise argparse.ArgumentError(None, "--dry-run needs the event of a comment")
    named_commit = dict(pairwise(event.comment.text.split())).get("--commit")
    return Rehearsal(arguments.checkout, arguments.permission, named_commit, event.default_branch)


def _create_github_host(event: Event, arguments: argparse.Namespace) -> Host:
    from .github_host import GitHubHost

    if not (token := os.environ.get("GITHUB_TOKEN")):
        raise argparse.ArgumentError(None, "set GITHUB_TOKEN, or give --dry-run")
    api_url = os.environ.get("GITHUB_API_URL", "https://api.github.com")
    return GitHubHost(api_url, token, event.repository, event.default_branch)


def _serve(host: Host, event: Event, arguments: argparse.Namespace) -> tuple[Reply, bool]:
    """Also returns whether the reply is final, or left to another run."""
    from .answer import answer
    from .follow import follow

    reply_id, reply = answer(host, event.comment) if event.comment else _resume(host, event.reply_id or 0)
    if arguments.dry_run or not reply.commit or follow(host, reply_id, reply, arguments.minutes * 60):
        return reply, True
    # Only builds that are still going justify another run; a reply that cannot be edited would be handed on forever.
    hands_over = bool(arguments.continue_in) and not all(build.is_over for build in reply.builds)
    if hands_over:
        host.dispatch(arguments.continue_in, {"reply_id": str(reply_id)})
    else:
        print(f"bot: stopped following reply {reply_id} before it was final", file=sys.stderr)
    return reply, hands_over


def _resume(host: Host, reply_id: int) -> tuple[int, Reply]:
    try:
        return reply_id, Reply.restore(host.read_reply(reply_id))
    except (ValueError, TypeError, KeyError, zlib.error) as error:
        raise HostError(f"comment {reply_id} cannot be followed: {error}") from error
