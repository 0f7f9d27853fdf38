"""What the bot needs of the place where the repository lives."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol


class HostError(Exception):
    """A request failed, after any retries."""


@dataclass(frozen=True)
class Comment:
    id: int
    pull_request: int
    author: str
    text: str
    # As GitHub writes times, which sort as text.
    created_at: str


@dataclass(frozen=True)
class PullRequest:
    number: int
    head: str
    # The repository is None if the fork has been deleted.
    head_repository: str | None
    head_branch: str
    base_branch: str
    is_open: bool
    merged_as: str | None


@dataclass(frozen=True)
class Run:
    id: int
    title: str
    url: str
    # GitHub's conclusion, or its status while there is none.
    state: str
    is_over: bool


class Host(Protocol):
    default_branch: str

    def permission_of(self, user: str) -> str: ...

    def pull_request(self, number: int) -> PullRequest: ...

    def was_pushed_before(self, pull: PullRequest, time: str) -> bool:
        """Whether the host's own clock shows that the head commit was on its branch by then."""

    def tip(self, branch: str) -> str: ...

    def read(self, path: str, revision: str) -> bytes | None: ...

    def folders(self, path: str, revision: str) -> list[str]: ...

    def merge(self, pull: PullRequest, method: str) -> str:
        """Fails unless the head is still `pull.head`. Returns the new commit."""

    def acknowledge(self, comment: Comment) -> None: ...

    def post_reply(self, pull_request: int, text: str) -> int: ...

    def edit_reply(self, reply: int, text: str) -> None: ...

    def read_reply(self, reply: int) -> str: ...

    def dispatch(self, workflow: str, inputs: dict[str, str]) -> None: ...

    def runs(self, since: str) -> Iterator[Run]: ...

    def failed_jobs(self, run: Run) -> list[str]: ...

    def set_status(self, commit: str, context: str, state: str, description: str, url: str) -> None: ...
