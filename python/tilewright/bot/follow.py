"""Keeps a reply, and the commit's statuses, up to date until every build has ended.

The bot polls. That asks nothing of the workflows, also sees runs that are cancelled or never start, and leaves the
reply with one writer.
"""

import logging
import time
from dataclasses import replace

from .host import Host, HostError, Run
from .reply import Build, Reply

_FIRST_PAUSE, _LONGEST_PAUSE = 2, 60
# GitHub lists a run within seconds of its dispatch.
_SECONDS_TO_APPEAR = 600

_log = logging.getLogger(__name__)


def follow(host: Host, reply_id: int, reply: Reply, seconds: float) -> bool:
    """Returns whether the reply is final. It is not, if the time ran out first."""
    start, pause = time.monotonic(), _FIRST_PAUSE
    shown = None
    unpublished: dict[str, Build] = {}
    while True:
        elapsed = time.monotonic() - start
        try:
            unpublished |= _update(host, reply, gives_up=elapsed > _SECONDS_TO_APPEAR)
        except HostError as error:
            _log.warning("Could not list the runs: %s", error)
        try:
            if reply.with_state() != shown:
                host.edit_reply(reply_id, reply.with_state())
                shown = reply.with_state()
        except HostError as error:
            _log.warning("Could not edit the reply: %s", error)
        unpublished = {
            key: build for key, build in unpublished.items() if not publish_status(host, reply.commit, build)
        }

        if all(build.is_over for build in reply.builds) and shown == reply.with_state() and not unpublished:
            return True
        if elapsed >= seconds:
            return False
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def publish_status(host: Host, commit: str, build: Build) -> bool:
    try:
        host.set_status(commit, build.status_context, build.commit_status, f"Build {build.outcome}", build.url)
    except HostError as error:
        _log.warning("Could not set the status %s: %s", build.status_context, error)
        return False
    return True


def _update(host: Host, reply: Reply, gives_up: bool) -> dict[str, Build]:
    """Returns the builds that have changed. If a request fails, none has."""
    if all(build.dispatch_error for build in reply.builds):
        return {}
    # The newest come first, so that a key's first run is the one that stays.
    runs = {run.title.rpartition("request=")[2]: run for run in host.runs(reply.created_at)}
    updated = [_updated(host, build, runs.get(build.key), gives_up) for build in reply.builds]
    changed = {new.key: new for old, new in zip(reply.builds, updated, strict=True) if new != old}
    reply.builds = updated
    return changed


def _updated(host: Host, build: Build, run: Run | None, gives_up: bool) -> Build:
    if run is None:
        return replace(build, state="not_found", is_over=True) if gives_up and not build.is_over else build
    jobs = [] if run.state != "failure" else build.failed_jobs
    if run.state == "failure" and build.state != "failure":
        jobs = [name[:60] for name in host.failed_jobs(run)[:3]]
    # A dispatch that got an error may have started a run all the same.
    return replace(build, url=run.url, state=run.state, is_over=run.is_over, failed_jobs=jobs, dispatch_error="")
