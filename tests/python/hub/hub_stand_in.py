"""The part of the Hub's API that serves and accepts kernels."""

import base64
import hashlib
import json

from .stand_in import Response, StandIn, route

REPO = r"([\w.-]+/[\w.-]+)"
COMMIT_DATE = "2026-05-01T12:00:00.000Z"


def _missing(what, **headers):
    return Response(404, {"error": f"{what} not found"}, {"X-Error-Code": f"{what}NotFound", **headers})


def _is_large(path):
    return ".so" in path


def _hash(path, content):
    if _is_large(path):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Hub(StandIn):
    page_size = 16

    def __init__(self):
        super().__init__()
        self.organizations = {"trusted": True, "unproven": False}
        self.branches = {}
        self.tags = {}
        self.pull_requests = {}
        self.commits = {}
        self.parents = {}
        self.large_files = {}

    def publish(self, repo, branch, files):
        branches = self.branches.setdefault(repo, {})
        branches[branch] = self._create_commit(files, branches.get(branch))
        return branches[branch]

    def open_pull_request(self, repo, base_branch, files):
        """Returns the commit of `refs/pr/<n>`, where n counts from 1."""
        refs = self.pull_requests.setdefault(repo, {})
        commit = refs[f"refs/pr/{len(refs) + 1}"] = self._create_commit(files, self.branches[repo][base_branch])
        return commit

    def _create_commit(self, files, parent):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit], self.parents[commit] = dict(files), parent
        return commit

    def files(self, repo, branch):
        return self.commits[self.branches[repo][branch]]

    def _find(self, repo, revision, then):
        if repo not in self.branches:
            return _missing("Repo")
        refs = self.branches[repo] | self.tags.get(repo, {}) | self.pull_requests.get(repo, {})
        hashes = (commit for commit in self.commits if len(revision) >= 7 and commit.startswith(revision.lower()))
        commit = refs.get(revision) or next(hashes, None)
        return then(commit, self.commits[commit]) if commit else _missing("Revision")

    @route("GET", r"/api/organizations/([^/]+)/overview")
    def organization(self, request, name):
        if name not in self.organizations:
            return Response(404, {"error": "no such organization"})
        return Response(200, {"name": name, "trustedKernelPublisher": self.organizations[name]})

    @route("GET", rf"/api/kernels/{REPO}/refs")
    def refs(self, request, repo):
        if repo not in self.branches:
            return _missing("Repo")
        branches, tags = (
            [{"name": name, "ref": f"refs/{kind}/{name}", "targetCommit": commit} for name, commit in refs.items()]
            for kind, refs in [("heads", self.branches[repo]), ("tags", self.tags.get(repo, {}))]
        )
        return Response(200, {"branches": branches, "tags": tags, "converts": []})

    @route("GET", rf"/api/kernels/{REPO}/commits/([^/]+)")
    def list_commits(self, request, repo, revision):
        def list_ancestors(commit, _):
            entries = []
            while commit:
                entries.append({"id": commit, "authors": [], "date": COMMIT_DATE, "title": "", "message": ""})
                commit = self.parents[commit]
            return self.page(request, entries)

        return self._find(repo, revision, list_ancestors)

    @route("GET", rf"/api/kernels/{REPO}/revision/([^/]+)")
    def revision(self, request, repo, revision):
        return self._find(repo, revision, lambda commit, _: Response(200, {"id": repo, "sha": commit}))

    @route("GET", rf"/api/kernels/{REPO}/tree/([^/]+)(?:/(.+))?")
    def tree(self, request, repo, revision, folder):
        prefix = f"{folder}/" if folder else ""

        def listing(_, files):
            entries = {}
            for path, content in sorted(files.items()):
                name, slash, _ = path.removeprefix(prefix).partition("/")
                if path.startswith(prefix) and slash and request.query["recursive"].lower() != "true":
                    entries[name] = {"type": "directory", "path": prefix + name, "oid": "0" * 40}
                elif path.startswith(prefix):
                    entries[path] = {"type": "file", "path": path, "size": len(content), "oid": "0" * 40}
            return self.page(request, list(entries.values())) if entries or not folder else _missing("Entry")

        return self._find(repo, revision, listing)

    @route("GET HEAD", rf"/kernels/{REPO}/resolve/([^/]+)/(.+)")
    def download(self, request, repo, revision, path):
        def serve(commit, files):
            if path not in files:
                return _missing("Entry", **{"X-Repo-Commit": commit})
            return Response(200, files[path], {"X-Repo-Commit": commit, "ETag": f'"{_hash(path, files[path])}"'})

        return self._find(repo, revision, serve)

    @route("POST", r"/api/repos/create")
    def create_repository(self, request):
        repo = "{organization}/{name}".format(**request.json)
        if request.headers["Authorization"] != "Bearer hf_writer":
            return Response(401, {"error": "Invalid credentials"})
        exists = repo in self.branches
        if not exists:
            self.publish(repo, "main", {})
        return Response(409 if exists else 200, {"url": f"{self.url}/kernels/{repo}"})

    @route("POST", rf"/api/kernels/{REPO}/branch/([^/]+)")
    def create_branch(self, request, repo, branch):
        exists = branch in self.branches[repo]
        self.branches[repo].setdefault(branch, self.branches[repo]["main"])
        return Response(409 if exists else 200, {})

    @route("POST", rf"/api/kernels/{REPO}/preupload/([^/]+)")
    def upload_modes(self, request, repo, branch):
        modes = {file["path"]: "lfs" if _is_large(file["path"]) else "regular" for file in request.json["files"]}
        files = [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]
        return Response(200, {"files": files})

    @route("POST", rf"/kernels/{REPO}\.git/info/lfs/objects/batch")
    def large_file_batch(self, request, repo):
        objects = [
            item | {"actions": {"upload": {"href": f"{self.url}/large/{item['oid']}"}}}
            for item in request.json["objects"]
        ]
        return Response(200, {"transfer": "basic", "objects": objects})

    @route("PUT", r"/large/(\w+)")
    def large_file(self, request, oid):
        self.large_files[oid] = request.body
        return Response()

    @route("POST", rf"/api/kernels/{REPO}/commit/([^/]+)")
    def commit(self, request, repo, branch):
        files = dict(self.files(repo, branch))
        for operation in map(json.loads, request.body.splitlines()):
            kind, value = operation["key"], operation["value"]
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                files[value["path"]] = (
                    self.large_files[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                )
        commit = self.publish(repo, branch, files)
        return Response(200, {"commitOid": commit, "commitUrl": f"{self.url}/kernels/{repo}/commit/{commit}"})
