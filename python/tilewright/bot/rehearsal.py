"""The host of `--dry-run`: it reads a checkout, and sends nothing anywhere."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .host import Comment, PullRequest, Run

_UNKNOWN_COMMIT = "0" * 40


@dataclass
class Rehearsal:
    checkout: Path
    permission: str
    head: str | None
    default_branch: str
    reply: str = ""

    def permission_of(self, user: str) -> str:
        return self.permission

    def pull_request(self, number: int) -> PullRequest:
        return PullRequest(number, self.head or _UNKNOWN_COMMIT, "", "", self.default_branch, True, None)

    def was_pushed_before(self, pull: PullRequest, time: str) -> bool:
        return True

    def tip(self, branch: str) -> str:
        return self.head or _UNKNOWN_COMMIT

    def read(self, path: str, revision: str) -> bytes | None:
        return (self.checkout / path).read_bytes() if (self.checkout / path).is_file() else None

    def folders(self, path: str, revision: str) -> list[str]:
        return [manifest.parent.name for manifest in (self.checkout / path).glob("*/build.toml")]

    def merge(self, pull: PullRequest, method: str) -> str:
        return pull.head

    def acknowledge(self, comment: Comment) -> None:
        pass

    def post_reply(self, pull_request: int, text: str) -> int:
        self.reply = text
        return 0

    def edit_reply(self, reply: int, text: str) -> None:
        self.reply = text

    def read_reply(self, reply: int) -> str:
        return self.reply

    def dispatch(self, workflow: str, inputs: dict[str, str]) -> None:
        pass

    def runs(self, since: str) -> Iterator[Run]:
        return iter(())

    def failed_jobs(self, run: Run) -> list[str]:
        return []

    def set_status(self, commit: str, context: str, state: str, description: str, url: str) -> None:
        pass
