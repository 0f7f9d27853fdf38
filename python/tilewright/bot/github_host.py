"""GitHub, through PyGithub's requests, paging and waits for rate limits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from github import Auth, Github, GithubException, GithubRetry, UnknownObjectException

from .host import Comment, HostError, PullRequest, Run


class _Retry(GithubRetry):
    def is_retry(self, method: str, status_code: int, has_retry_after: bool = False) -> bool:
        # A server error may come after the work was done, and repeating a dispatch would build twice.
        return not (method == "POST" and status_code >= 500) and super().is_retry(method, status_code, has_retry_after)


@contextmanager
def _requesting() -> Iterator[None]:
    try:
        yield
    except GithubException as error:
        message = error.data.get("message") if isinstance(error.data, dict) else None
        raise HostError(f"HTTP {error.status}" + (f": {message}" if message else "")) from error
    except OSError as error:
        raise HostError(f"GitHub did not answer: {type(error).__name__}") from error


class GitHubHost:
    def __init__(self, api_url: str, token: str, repository: str, default_branch: str) -> None:
        retry = _Retry(
            total=5,
            read=0,
            backoff_factor=1,
            status_forcelist=[429, 500, 502, 503, 504],
            allowed_methods=["GET", "POST", "PUT", "PATCH"],
            raise_on_status=False,
        )
        self._client = Github(auth=Auth.Token(token), base_url=api_url, retry=retry, per_page=100, lazy=True)
        self._repository = self._client.get_repo(repository)
        self._path = f"/repos/{repository}"
        self.default_branch = default_branch

    def _request(self, method: str, path: str, **arguments: Any) -> Any:
        with _requesting():
            return self._client.requester.requestJsonAndCheck(method, path, **arguments)[1]

    def permission_of(self, user: str) -> str:
        with _requesting():
            return self._repository.get_collaborator_permission(user)

    def pull_request(self, number: int) -> PullRequest:
        pull = self._request("GET", f"{self._path}/pulls/{number}")
        return PullRequest(
            number=number,
            head=pull["head"]["sha"],
            head_repository=(pull["head"]["repo"] or {}).get("full_name"),
            head_branch=pull["head"]["ref"],
            base_branch=pull["base"]["ref"],
            is_open=pull["state"] == "open",
            merged_as=pull["merge_commit_sha"] if pull["merged"] else None,
        )

    def was_pushed_before(self, pull: PullRequest, time: str) -> bool:
        # A commit's own dates are whatever its author wrote.
        query = {"ref": f"refs/heads/{pull.head_branch}", "direction": "desc", "per_page": 1}
        pushes = self._request("GET", f"/repos/{pull.head_repository}/activity", parameters=query)
        return any(push["after"] == pull.head and push["timestamp"] < time for push in pushes[:1])

    def tip(self, branch: str) -> str:
        return str(self._request("GET", f"{self._path}/branches/{quote(branch)}")["commit"]["sha"])

    def read(self, path: str, revision: str) -> bytes | None:
        with _requesting():
            try:
                entry = self._repository.get_contents(path, ref=revision)
                is_file = not isinstance(entry, list) and entry.encoding == "base64"
                return entry.decoded_content if is_file else None  # type: ignore[union-attr]
            except UnknownObjectException:
                return None

    def folders(self, path: str, revision: str) -> list[str]:
        with _requesting():
            try:
                entries = self._repository.get_contents("" if path == "." else path, ref=revision)
                return [entry.name for entry in entries if entry.type == "dir"] if isinstance(entries, list) else []
            except UnknownObjectException:
                return []

    def merge(self, pull: PullRequest, method: str) -> str:
        body = {"sha": pull.head, "merge_method": method}
        return str(self._request("PUT", f"{self._path}/pulls/{pull.number}/merge", input=body)["sha"])

    def acknowledge(self, comment: Comment) -> None:
        self._request("POST", f"{self._path}/issues/comments/{comment.id}/reactions", input={"content": "+1"})

    def post_reply(self, pull_request: int, text: str) -> int:
        return int(self._request("POST", f"{self._path}/issues/{pull_request}/comments", input={"body": text})["id"])

    def edit_reply(self, reply: int, text: str) -> None:
        self._request("PATCH", f"{self._path}/issues/comments/{reply}", input={"body": text})

    def read_reply(self, reply: int) -> str:
        comment = self._request("GET", f"{self._path}/issues/comments/{reply}")
        if comment["user"]["type"] != "Bot":
            raise HostError(f"comment {reply} was not written by a bot")
        return str(comment["body"])

    def dispatch(self, workflow: str, inputs: dict[str, str]) -> None:
        body = {"ref": self.default_branch, "inputs": inputs}
        self._request("POST", f"{self._path}/actions/workflows/{workflow}/dispatches", input=body)

    def runs(self, since: str) -> Iterator[Run]:
        with _requesting():
            # A run from another branch could copy a title and report whatever it likes.
            filters = {"event": "workflow_dispatch", "branch": self.default_branch, "created": f">={since}"}
            for run in self._repository.get_workflow_runs(**filters):  # type: ignore[arg-type]
                yield Run(
                    run.id, run.display_title, run.html_url, run.conclusion or run.status, run.status == "completed"
                )

    def failed_jobs(self, run: Run) -> list[str]:
        with _requesting():
            jobs = self._repository.get_workflow_run(run.id).jobs()
            return [job.name for job in jobs if job.conclusion in ("failure", "timed_out")]

    def set_status(self, commit: str, context: str, state: str, description: str, url: str) -> None:
        body = {"context": context, "state": state, "description": description, "target_url": url or None}
        self._request("POST", f"{self._path}/statuses/{commit}", input=body)
