"""The event file that GitHub gives a workflow."""

import json
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from .command import is_addressed_to_bot
from .host import Comment

_MEMBER_ASSOCIATIONS = ("OWNER", "MEMBER", "COLLABORATOR")


@dataclass(frozen=True)
class Event:
    """Asks for an answer to a comment, or for a reply to be followed further, or for nothing."""

    repository: str
    default_branch: str
    comment: Comment | None = None
    reply_id: int | None = None
    ignored_because: str = ""
    # False also for a maintainer whose membership of the organization is private.
    is_public_member: bool = True


def read_event(path: Path) -> Event:
    """Raises OSError or ValueError."""
    event = json.loads(path.read_bytes())
    try:
        place = event["repository"]["full_name"], event["repository"]["default_branch"]
        if "inputs" in event:
            return Event(*place, reply_id=int(event["inputs"]["reply_id"]))
        comment, issue = event["comment"], event["issue"]
        reasons = {
            "it is not a new comment on a pull request": event["action"] != "created" or "pull_request" not in issue,
            "a bot wrote it": comment["user"].get("type") == "Bot",
            "it is not addressed to the bot": not is_addressed_to_bot(comment["body"] or ""),
        }
        if reason := next((reason for reason, holds in reasons.items() if holds), ""):
            return Event(*place, ignored_because=reason)
        author, time = comment["user"]["login"], _as_github_writes(comment["created_at"])
        return Event(
            *place,
            Comment(int(comment["id"]), int(issue["number"]), author, comment["body"], time),
            is_public_member=comment["author_association"] in _MEMBER_ASSOCIATIONS,
        )
    except KeyError as error:
        raise ValueError(f"the key {error} is missing") from error
    except (TypeError, AttributeError, OverflowError) as error:
        raise ValueError("it is not an issue_comment or workflow_dispatch event") from error


def _as_github_writes(time: str) -> str:
    """Times are compared as text, so all must be in one zone."""
    return datetime.strptime(time, "%Y-%m-%dT%H:%M:%S%z").astimezone(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
