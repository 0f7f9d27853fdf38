"""The part of GitHub's API that the bot uses, for one repository with one pull request."""

import base64
from pathlib import PurePosixPath

from .stand_in import Response, StandIn, route

REPO = "/repos/acme/kernels"
HEAD, TIP, MERGED = "a" * 40, "b" * 40, "c" * 40
COMMENTED_AT = "2026-05-01T12:00:00Z"
NOT_FOUND = Response(404, {"message": "Not Found"})


class GitHub(StandIn):
    def __init__(self, files):
        super().__init__()
        self.trees = {HEAD: dict(files), TIP: dict(files)}
        self.permissions = {"reader": "read", "writer": "write", "admin": "admin"}
        self.pull = {
            "state": "open",
            "merged": False,
            "merge_commit_sha": "d" * 40,
            "head": {"sha": HEAD, "ref": "faster", "repo": {"full_name": "fork/kernels"}},
            "base": {"ref": "main"},
        }
        # The newest first.
        self.pushes = [{"after": HEAD, "timestamp": "2026-05-01T11:59:59Z"}]
        # Each workflow's declared inputs, or None to accept any.
        self.workflows = dict.fromkeys(["build.yaml", "build-mac.yaml", "build-windows.yaml", "security-audit.yml"])
        self.dispatches = []
        self.runs = []
        # Every version of each comment.
        self.comments = {}
        self.statuses = {}

    @property
    def reply(self):
        (versions,) = self.comments.values()
        return versions[-1]

    def finish(self, conclusion, title=""):
        for run in self.runs:
            if title in run["display_title"] and run["status"] != "completed":
                run |= {"status": "completed", "conclusion": conclusion}

    @route("GET", rf"{REPO}/collaborators/([^/]+)/permission")
    def permission(self, request, user):
        return Response(200, {"permission": self.permissions.get(user, "none")})

    @route("GET", rf"{REPO}/pulls/123")
    def pull_request(self, request):
        return Response(200, self.pull)

    @route("GET", r"/repos/fork/kernels/activity")
    def activity(self, request):
        return Response(200, self.pushes if request.query["ref"] == "refs/heads/faster" else [])

    @route("GET", rf"{REPO}/branches/main")
    def branch(self, request):
        return Response(200, {"commit": {"sha": TIP}})

    @route("GET", rf"{REPO}/contents/?(.*)")
    def contents(self, request, path):
        files = self.trees[TIP if request.query["ref"] == "main" else request.query["ref"]]
        if path in files:
            content = base64.b64encode(files[path]).decode()
            return Response(200, {"type": "file", "path": path, "encoding": "base64", "content": content})
        below = [PurePosixPath(file).relative_to(path) for file in files if PurePosixPath(file).is_relative_to(path)]
        entries = {file.parts[0]: "dir" if len(file.parts) > 1 else "file" for file in below}
        return Response(200, [{"name": name, "type": kind} for name, kind in entries.items()]) if below else NOT_FOUND

    @route("PUT", rf"{REPO}/pulls/123/merge")
    def merge(self, request):
        if request.json["sha"] != self.pull["head"]["sha"]:
            return Response(409, {"message": "Head branch was modified."})
        self.pull |= {"state": "closed", "merged": True, "merge_commit_sha": MERGED}
        return Response(200, {"sha": MERGED, "merged": True})

    @route("POST", rf"{REPO}/issues/comments/7/reactions")
    def react(self, request):
        return Response(201, {"id": 1})

    @route("POST", rf"{REPO}/issues/123/comments")
    def post_comment(self, request):
        number = 1000 + len(self.comments)
        self.comments[number] = []
        return self.comment(request, number)

    @route("GET PATCH", rf"{REPO}/issues/comments/(\d+)")
    def comment(self, request, number):
        if int(number) not in self.comments:
            return NOT_FOUND
        if request.method != "GET" and len(request.json["body"]) > 65536:
            return Response(422, {"message": "Body is too long"})
        versions = self.comments[int(number)]
        versions += [request.json["body"]] if request.method != "GET" else []
        return Response(200, {"id": int(number), "body": versions[-1], "user": {"type": "Bot"}})

    @route("POST", rf"{REPO}/actions/workflows/([^/]+)/dispatches")
    def dispatch(self, request, file):
        inputs = request.json["inputs"]
        if file not in self.workflows:
            return NOT_FOUND
        if request.json["ref"] != "main" or inputs.keys() - (self.workflows[file] or inputs).keys():
            return Response(422, {"message": "Unexpected inputs provided"})
        self.dispatches.append((file, inputs))
        title = f"{file} / {inputs.get('kernel_name')} / mode=release / request={inputs.get('dispatch_key')}"
        number = len(self.runs) + 1
        run = {"id": number, "display_title": title, "html_url": f"https://github.test/runs/{number}"}
        self.runs.append(run | {"status": "queued", "conclusion": None})
        return Response(204)

    @route("GET", rf"{REPO}/actions/runs")
    def list_runs(self, request):
        runs = self.runs[::-1] if request.query["created"] == f">={COMMENTED_AT}" else []
        return self.page(request, runs, lambda page: {"total_count": len(runs), "workflow_runs": page})

    @route("GET", rf"{REPO}/actions/runs/(\d+)")
    def run(self, request, number):
        return Response(200, self.runs[int(number) - 1] | {"jobs_url": f"{self.url}{request.path}/jobs"})

    @route("GET", rf"{REPO}/actions/runs/(\d+)/jobs")
    def jobs(self, request, number):
        jobs = [{"name": f"job {n}", "conclusion": "failure" if n == 5 else "success"} for n in range(6)]
        return self.page(request, jobs, lambda page: {"total_count": len(jobs), "jobs": page})

    @route("POST", rf"{REPO}/statuses/(\w+)")
    def status(self, request, commit):
        self.statuses[commit, request.json["context"]] = request.json["state"]
        return Response(201, {"id": 1})
