"""The bot's reply. It carries its own state, so that a later run of the bot can go on updating it."""

import base64
import json
import re
import zlib
from collections import Counter
from dataclasses import asdict, dataclass, field

# GitHub rejects a comment of more characters. Counting UTF-8 bytes satisfies every definition of a character.
MAX_COMMENT_BYTES = 65536
_TRUNCATION_NOTE = "\n\nTruncated to GitHub's size limit. The log of the bot's job has the whole reply."

_STATE = re.compile(r"\n\n<!-- kernel-bot ([A-Za-z0-9+/=]+) -->\s*\Z")

# For each state of a run: the word in the reply, and the commit status.
_OUTCOMES = {
    "success": ("passed", "success"),
    "failure": ("failed", "failure"),
    "timed_out": ("timed out", "failure"),
    "startup_failure": ("failed to start", "failure"),
    "in_progress": ("in progress", "pending"),
}


@dataclass
class Build:
    """One dispatch. An audit has no kernel."""

    kernel: str
    workflow: str
    key: str
    status_context: str
    hub_url: str = ""
    dispatch_error: str = ""
    url: str = ""
    state: str = "queued"
    is_over: bool = False
    failed_jobs: list[str] = field(default_factory=list)

    @property
    def outcome(self) -> str:
        return self._meaning()[0]

    @property
    def commit_status(self) -> str:
        return self._meaning()[1]

    def _meaning(self) -> tuple[str, str]:
        other = (self.state.replace("_", " "), "error") if self.is_over else ("queued", "pending")
        return _OUTCOMES.get(self.state, other)

    @property
    def label(self) -> str:
        return f"{self.kernel} ({self.workflow})" if self.kernel else self.workflow


@dataclass
class Reply:
    created_at: str
    # The lines under the headline.
    facts: dict[str, str] = field(default_factory=dict)
    # The commit that shows the statuses.
    commit: str = ""
    builds: list[Build] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    merge_result: str = ""
    failure: str = ""
    is_dispatching: bool = False

    def text(self) -> str:
        stage = "failed" if self.failure else "received" if self.is_dispatching else "processed"
        paragraphs = [
            f"Build request {stage}.",
            "\n".join(f"{name}: {as_code(value)}" for name, value in self.facts.items()),
            self.failure and f"Failure: {self.failure}",
            self.merge_result and f"Merge result: {self.merge_result}",
            *(["Status: `processing`"] if self.is_dispatching else self._results()),
            "\n".join(f"Skipped: {note}" for note in self.skipped),
        ]
        return "\n\n".join(filter(None, paragraphs))

    def _results(self) -> list[str]:
        builds = sorted(self.builds, key=lambda build: (build.workflow, build.kernel))
        sent = [build for build in builds if not build.dispatch_error]
        unsent = [as_code(f"{build.label} ({build.dispatch_error})") for build in builds if build.dispatch_error]
        uploads = sorted({build.hub_url for build in sent if build.hub_url and build.state == "success"})
        counts = ", ".join(f"{count} {word}" for word, count in Counter(build.outcome for build in builds).items())
        return [
            f"Result: {counts}" if sent else "",
            "\n".join([f"Dispatched ({len(sent)}):", *map(_line, sent)]) if sent else "",
            f"Failed ({len(unsent)}): {', '.join(unsent)}" if unsent else "",
            "\n".join(["Hub uploads:", *(f"- Hub repo: {url}" for url in uploads)]) if uploads else "",
        ]

    def with_state(self) -> str:
        """The comment's body, of at most `MAX_COMMENT_BYTES`. Only the visible text is truncated, never the state."""
        state = base64.b64encode(zlib.compress(json.dumps(asdict(self), ensure_ascii=False).encode())).decode()
        suffix = f"\n\n<!-- kernel-bot {state} -->" if self.builds else ""
        return _truncate_lines(self.text(), MAX_COMMENT_BYTES - len(suffix)) + suffix

    @staticmethod
    def restore(comment: str) -> "Reply":
        state = _STATE.search(comment.replace("\r\n", "\n"))
        if not state:
            raise ValueError("it lists no builds of this bot")
        payload = base64.b64decode(state[1])
        # Replies of version 0.1.0 hold uncompressed JSON.
        fields = json.loads(payload if payload.startswith(b"{") else zlib.decompress(payload))
        return Reply(**fields | {"builds": [Build(**build) for build in fields["builds"]]})


def as_code(text: object) -> str:
    """Keeps any text from becoming markup or a mention."""
    return "`" + " ".join(str(text).replace("`", "'").split())[:1100] + "`"


def _truncate_lines(text: str, max_bytes: int) -> str:
    """Keeps whole lines, so that no code span is left open."""
    encoded = text.encode()
    if len(encoded) <= max_bytes:
        return text
    return encoded[: max_bytes - len(_TRUNCATION_NOTE)].rpartition(b"\n")[0].decode() + _TRUNCATION_NOTE


def _line(build: Build) -> str:
    link = build.url or ("no run appeared" if build.is_over else "dispatched, but run URL is not available yet")
    outcome = build.outcome if build.commit_status in ("success", "pending") else f"**{build.outcome}**"
    jobs = " in " + ", ".join(map(as_code, build.failed_jobs)) if build.failed_jobs else ""
    return f"- `{build.label}`: {link} ({outcome}{jobs})"
