"""The reply ends up showing each build's result, whatever GitHub does meanwhile."""

import base64
import json
import random
import time
from dataclasses import asdict

import pytest

from tilewright.bot.plan import MOST_BUILDS
from tilewright.bot.reply import Reply

from .bot_support import REPOSITORY, event, manifest
from .github_stand_in import HEAD
from .stand_in import Response


def visible(reply):
    return reply.partition("\n\n<!--")[0]


def test_the_reply_follows_each_build_to_its_end(bot, github):
    steps = [
        lambda: github.runs[0].update(status="in_progress"),
        lambda: None,
        lambda: github.finish("cancelled", "build-mac"),
        lambda: github.finish("failure", "build.yaml"),
    ]
    assert bot(event("/kernel-bot build relu"), steps=steps) == 0
    facts = (
        f"Command: `/kernel-bot build relu`\nMode: `build only`\nTarget branch: `pr-123`\nPR head SHA: `{HEAD}`\n"
        "Workflows: `build.yaml, build-mac.yaml, build-windows.yaml`"
    )
    versions = [visible(version) for version in github.comments[1000]]
    assert versions[0] == f"Build request received.\n\n{facts}\n\nStatus: `processing`"
    assert "Result: 2 queued, 1 in progress" in versions[2]
    assert len(versions) == 6
    assert versions[-1] == (
        f"Build request processed.\n\n{facts}\n\nResult: 1 cancelled, 1 passed, 1 failed\n\nDispatched (3):\n"
        "- `relu (build-mac.yaml)`: https://github.test/runs/2 (**cancelled**)\n"
        "- `relu (build-windows.yaml)`: https://github.test/runs/3 (passed)\n"
        "- `relu (build.yaml)`: https://github.test/runs/1 (**failed** in `job 5`)"
    )
    assert {context: state for (_, context), state in github.statuses.items()} == {
        "Build / relu": "failure",
        "Build (macOS) / relu": "error",
        "Build (Windows) / relu": "success",
    }


def test_a_failed_dispatch_is_listed_and_not_repeated(bot, github):
    del github.workflows["build-mac.yaml"]
    github.fail("POST", "build.yaml/dispatches", Response(500, {"message": "`@all` oops"}))
    assert bot(event("/kernel-bot build relu")) == 0
    assert (
        "Failed (2): `relu (build-mac.yaml) (HTTP 404: Not Found)`, `relu (build.yaml) (HTTP 500: '@all' oops)`"
        in github.reply
    )
    assert len(github.sent("POST", "dispatches")) == 3
    assert sorted(github.statuses.values()) == ["error", "error", "success"]


def test_the_request_fails_if_every_dispatch_does(bot, github):
    github.workflows.clear()
    assert bot(event("/kernel-bot build rotary")) == 1
    assert github.reply.startswith("Build request failed.")
    assert "Failed (1): `rotary (build.yaml) (HTTP 404: Not Found)`" in github.reply


def test_waits_out_rate_limits(bot, github, waits):
    reset = {"X-RateLimit-Reset": int(time.time()) + 900}
    github.fail("GET", "permission", Response(403, {"message": "API rate limit exceeded for installation"}, reset))
    github.fail("POST", "dispatches", Response(403, {"message": "secondary rate limit"}, {"Retry-After": 31}))
    github.fail("PATCH", "comments", Response(429, {}, {"Retry-After": 32}))
    github.fail("GET", "pulls/123", Response(503), times=2)
    assert bot(event("/kernel-bot build rotary")) == 0
    assert len(github.dispatches) == 1
    assert "Result: 1 passed" in github.reply
    assert {31, 32} <= set(waits)
    assert 600 < max(waits) <= 901


def test_outlasts_an_outage(bot, github):
    def outage():
        github.finish("failure")
        for method, path in [("GET", "actions/runs$"), ("GET", "jobs"), ("PATCH", "comments"), ("POST", "statuses")]:
            github.fail(method, path, Response(502), times=7)

    github.fail("POST", "reactions", Response(500))
    assert bot(event("/kernel-bot build rotary"), steps=[outage]) == 0
    assert "(**failed** in `job 5`)" in github.reply
    assert list(github.statuses.values()) == ["failure"]


def test_a_run_that_never_appears_is_reported(bot, github):
    github.fail("POST", "dispatches", Response(204))
    assert bot(event("/kernel-bot build rotary")) == 0
    assert "no run appeared (**not found**)" in github.reply
    assert list(github.statuses.values()) == ["error"]


def test_long_builds_are_handed_to_another_run(bot, github):
    github.workflows["bot.yaml"] = {"reply_id": ""}
    options = ["--minutes", "1", "--continue-in", "bot.yaml"]
    assert bot(event("/kernel-bot build-and-stage rotary"), *options, steps=[lambda: None] * 9) == 0
    assert "Result: 1 queued" in github.reply
    assert "Hub uploads" not in github.reply
    assert github.dispatches[-1] == ("bot.yaml", {"reply_id": "1000"})

    assert bot(REPOSITORY | {"inputs": github.dispatches[-1][1]}, *options) == 0
    assert "Result: 1 passed" in github.reply
    assert "Hub uploads" in github.reply
    assert len(github.dispatches) == 2


def test_a_rerun_can_be_brought_into_the_reply(bot, github, capsys):
    bot(event("/kernel-bot build rotary"), steps=[lambda: github.finish("failure")])
    github.runs[0] |= {"status": "in_progress", "conclusion": None}
    assert bot(REPOSITORY | {"inputs": {"reply_id": "1000"}}) == 0
    assert visible(github.reply).endswith("(passed)")
    github.comments[1000].append("Something else")
    assert bot(REPOSITORY | {"inputs": {"reply_id": "1000"}}) == 1
    assert "comment 1000 cannot be followed" in capsys.readouterr().err


def test_the_most_builds_fit_in_one_reply(bot, github):
    names = [f"long-kernel-{n:03}" for n in range(MOST_BUILDS // 2 + 1)]
    github.page_size = 100
    github.trees[HEAD] = {f"{name}/build.toml": manifest("cpu metal") for name in names}
    assert bot(event(f"/kernel-bot build-and-stage {' '.join(names[1:])}")) == 0
    assert f"Result: {MOST_BUILDS} passed" in github.reply
    assert bot(event(f"/kernel-bot build {' '.join(names)}")) == 1
    assert f"at most {MOST_BUILDS} builds" in github.comments[1001][-1]


@pytest.mark.parametrize(("code_points", "is_truncated"), [(range(97, 123), False), (range(0x20000, 0x2A000), True)])
def test_the_most_failures_fit_in_one_reply(bot, github, capsys, code_points, is_truncated):
    generator = random.Random(0)
    names = [f"long-kernel-name-{n:014}" for n in range(MOST_BUILDS // 2)]
    github.page_size = 100
    github.trees[HEAD] = {f"{name}/build.toml": manifest("cpu metal") for name in names}

    def fail_every_job():
        github.finish("failure")
        for run in github.runs:
            run["html_url"] = f"https://github.test/{'o' * 39}/{'r' * 100}/actions/runs/{run['id']:011}"
            job_names = ["".join(map(chr, generator.choices(code_points, k=80))) for _ in range(4)]
            jobs = [{"name": name, "conclusion": "failure"} for name in job_names]
            github.fail("GET", f"runs/{run['id']}/jobs", Response(200, {"total_count": 4, "jobs": jobs}))

    assert bot(event(f"/kernel-bot build-and-stage {' '.join(names)}"), steps=[fail_every_job]) == 0
    assert f"Result: {MOST_BUILDS} failed" in github.reply
    assert ("Truncated" in github.reply) == is_truncated
    assert (github.reply.count("**failed**") < MOST_BUILDS) == is_truncated
    assert capsys.readouterr().out.count("**failed**") == MOST_BUILDS
    assert [len(build.failed_jobs) for build in Reply.restore(github.reply).builds] == [3] * MOST_BUILDS


def test_a_refusal_with_many_long_causes_fits_in_one_reply(bot, github):
    names = [f"k{n}" for n in range(80)]
    duplicate_table = f"[{'x' * 2000}]\n".encode() * 2
    github.trees[HEAD] = {f"{name}/build.toml": duplicate_table for name in names}
    assert bot(event(f"/kernel-bot build {' '.join(names)}")) == 1
    assert "`k0/build.toml` cannot be read" in github.reply
    assert "Truncated" in github.reply
    assert github.reply.count("`") % 2 == 0


def test_a_reply_with_uncompressed_state_can_be_resumed(bot, github):
    bot(event("/kernel-bot build rotary"), steps=[lambda: github.finish("failure")])
    state = base64.b64encode(json.dumps(asdict(Reply.restore(github.reply))).encode()).decode()
    github.comments[1000].append(f"{visible(github.reply)}\n\n<!-- kernel-bot {state} -->")
    github.runs[0]["conclusion"] = "success"
    assert bot(REPOSITORY | {"inputs": {"reply_id": "1000"}}) == 0
    assert "Result: 1 passed" in github.reply
