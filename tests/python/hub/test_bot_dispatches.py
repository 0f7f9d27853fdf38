"""What a comment makes the bot dispatch, over HTTP."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright
from tilewright.cli import main

from .bot_support import BACKENDS, FILES, event, manifest
from .builds import write
from .github_stand_in import COMMENTED_AT, HEAD, MERGED, TIP
from .stand_in import Response

PUSHED_LATER = "e" * 40


def inputs_of(github):
    ((_, inputs),) = github.dispatches
    return {name: value for name, value in inputs.items() if name != "dispatch_key"}


def test_ten_kernels_give_fifteen_dispatches(bot, github):
    assert bot(event(f"/kernel-bot build {' '.join(BACKENDS)}")) == 0
    sent = {(file, inputs["kernel_name"]): inputs["backends"] for file, inputs in github.dispatches}
    linux = {("build.yaml", k): ",".join(sorted(set(names.split()) - {"metal"})) for k, names in BACKENDS.items()}
    assert len(github.dispatches) == 15
    assert sent == linux | {
        ("build-mac.yaml", "activation"): "metal",
        ("build-mac.yaml", "paged-attention"): "metal",
        ("build-mac.yaml", "relu"): "metal",
        ("build-windows.yaml", "activation"): "cuda",
        ("build-windows.yaml", "relu"): "cuda,xpu",
    }
    for file, inputs in github.dispatches:
        assert re.fullmatch(rf"pr123-{inputs['kernel_name']}-{file}-[0-9a-f]{{12}}", inputs["dispatch_key"])
    assert "Result: 15 passed\n\nDispatched (15):\n- `activation (build-mac.yaml)`: https://" in github.reply
    assert list(github.statuses.values()) == ["success"] * 15
    assert [request.json for request in github.sent("POST", "reactions")] == [{"content": "+1"}]


PR = {"head_sha": HEAD, "pr_number": "123", "target_branch": "pr-123"}
RELEASE = {"repo_prefix": "kernels-community", "bot_comment_id": "1000"}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("build rotary", PR | {"repo_prefix": "kernels-community", "upload": "false"}),
        ("build-and-stage rotary", PR | {"repo_prefix": "kernels-staging", "bot_comment_id": "1000"}),
        ("merge-and-upload rotary", RELEASE | {"head_sha": MERGED}),
        ("release rotary --branch v9", RELEASE | {"head_sha": TIP, "target_branch": "v9"}),
    ],
)
def test_each_command_builds_one_commit(bot, github, command, expected):
    assert bot(event(f"/kernel-bot {command}", "admin")) == 0
    assert inputs_of(github) == {"kernel_name": "rotary", "mode": "release", "backends": "cpu,cuda,xpu"} | expected
    assert github.statuses == {(expected["head_sha"], "Build / rotary"): "success"}
    assert github.pull["merged"] == command.startswith("merge")
    uploads = f"Hub uploads:\n- Hub repo: https://huggingface.co/kernels/{expected['repo_prefix']}/rotary"
    assert (uploads in github.reply) == ("upload" not in expected)


@pytest.mark.parametrize(("command", "builds"), [("security", 0), ("security-and-build rotary vllm-moe", 2)])
def test_an_audit_is_dispatched_once(bot, github, command, builds):
    assert bot(event(f"/kernel-bot {command}")) == 0
    assert [file for file, _ in github.dispatches] == ["build.yaml"] * builds + ["security-audit.yml"]
    assert github.dispatches[-1][1].keys() == {"pr_number", "head_sha", "dispatch_key"}


def test_a_scoped_run_has_its_own_status_and_notes_what_it_skips(bot, github):
    assert bot(event("/kernel-bot build relu[cpu] vllm-moe[xpu] relu[metal]")) == 0
    assert github.statuses.keys() == {(HEAD, "Build / relu [cpu]"), (HEAD, "Build (macOS) / relu")}
    assert "Skipped: `vllm-moe` has no xpu backend" in github.reply


def test_kernels_come_from_the_pull_request_and_settings_do_not(bot, github):
    github.trees[TIP][".github/kernel-bot.toml"] = b'\xef\xbb\xbfkernels = "src/"\r\nstaging = "ours"\r\n'
    github.trees[HEAD] = {".github/kernel-bot.toml": b'windows = ["new"]', "src/new/build.toml": manifest("cuda")}
    assert bot(event("/kernel-bot build-and-stage new")) == 0
    assert inputs_of(github)["repo_prefix"] == "ours"


def push(github):
    github.pull["head"]["sha"] = PUSHED_LATER
    github.trees[PUSHED_LATER] = FILES


def push_with_the_comment(github):
    push(github)
    github.pushes.insert(0, {"after": PUSHED_LATER, "timestamp": COMMENTED_AT})


def put(commit, path, content):
    return lambda github: github.trees[commit].update({path: content})


@pytest.mark.parametrize(
    ("command", "user", "prepare", "cause"),
    [
        ("build relu; curl @evil `x`", "writer", None, "cannot contain the character U+003B.\n\nUsage: `/kernel-bot <"),
        ("build relu", "reader", None, "`build` needs write or admin permission, and `reader` has `read`"),
        ("release relu", "writer", None, "`release` needs admin permission"),
        ("merge-and-upload relu flash-attn", "admin", None, "no kernel `flash-attn`; did you mean `flash-attn2`?"),
        ("build rmsnorm[cuda]", "writer", None, "nothing to build: `rmsnorm` has no cuda backend"),
        ("build relu", "writer", put(HEAD, "relu/build.toml", b"[general"), "`relu/build.toml` cannot be read"),
        ("build relu", "writer", put(HEAD, "relu/build.toml", b"general = 1"), "general.backends must be a list"),
        ("build relu", "writer", put(HEAD, "relu/build.toml", manifest("tpu")), "backends that no workflow builds"),
        ("build relu", "writer", put(TIP, ".github/kernel-bot.toml", b"window = []"), "window is not one of"),
        ("build relu", "writer", put(TIP, ".github/kernel-bot.toml", b"windows = [1]"), "must be a list of names"),
        ("build relu", "writer", put(TIP, ".github/kernel-bot.toml", b"merge-method = 'SQUASH'"), "must be squash"),
        ("build relu", "writer", push_with_the_comment, f"repeat the command with `--commit {PUSHED_LATER}`"),
        ("merge-and-upload relu", "writer", push, "does not show that the head was pushed before this command"),
        ("build relu", "writer", lambda github: github.pull["head"].update(repo=None), "--commit"),
        ("build relu", "writer", lambda github: github.fail("GET", "activity", Response(404, {})), "--commit"),
        (f"build relu --commit {HEAD}", "writer", push, f"the head is `{PUSHED_LATER}`, not `{HEAD}`"),
        ("merge-and-upload relu", "writer", lambda github: github.pull.update(state="closed"), "is closed"),
        ("merge-and-upload relu", "writer", lambda github: github.pull["base"].update(ref="x"), "not target `main`"),
        ("build relu", "writer", lambda github: github.fail("GET", "permission", Response(502), 9), "`HTTP 502`"),
    ],
)
def test_a_refusal_names_its_cause_and_dispatches_nothing(bot, github, command, user, prepare, cause):
    if prepare:
        prepare(github)
    assert bot(event(f"/kernel-bot {command}", user)) == 1
    assert github.reply.startswith("Build request failed.")
    assert cause in github.reply
    assert "@" not in github.reply
    assert (github.dispatches, github.statuses, github.pull["merged"]) == ([], {}, False)


def test_naming_the_commit_approves_a_later_push(bot, github):
    push_with_the_comment(github)
    assert bot(event(f"/kernel-bot build rotary --commit {PUSHED_LATER}")) == 0
    assert inputs_of(github)["head_sha"] == PUSHED_LATER


@pytest.mark.parametrize("command", ["build", "merge-and-upload"])
def test_a_push_after_the_checks_is_neither_built_nor_merged(bot, github, command):
    github.fail("POST", "123/comments", lambda response: push(github) or response)
    bot(event(f"/kernel-bot {command} rotary"))
    assert [inputs["head_sha"] for _, inputs in github.dispatches] == ([HEAD] if command == "build" else [])
    assert not github.pull["merged"]
    assert ("the merge failed: `HTTP 409: Head branch was modified.`" in github.reply) == (command != "build")


@pytest.mark.parametrize(
    "ignored",
    [
        event("/kernel-bot build relu", kind="Bot"),
        event("Please run /kernel-bot build relu"),
        event("/kernel-bot build relu") | {"action": "edited"},
        event("/kernel-bot build relu") | {"issue": {"number": 123}},
    ],
)
def test_other_comments_get_no_request(bot, github, ignored, capsys):
    assert bot(ignored) == 0
    assert "is ignored" in capsys.readouterr().out
    assert github.requests == []


@pytest.mark.parametrize("association", ["CONTRIBUTOR", "NONE"])
@pytest.mark.parametrize(("command", "user"), [("build", "writer"), ("release", "admin")])
def test_a_maintainer_with_private_membership_starts_builds(bot, github, command, user, association):
    assert bot(event(f"/kernel-bot {command} rotary", user, association=association)) == 0
    assert "Result: 1 passed" in github.reply


def test_a_maintainer_with_private_membership_gets_refusals(bot, github):
    assert bot(event("/kernel-bot release rotary", "writer", association="NONE")) == 1
    assert "`release` needs admin permission" in github.reply


@pytest.mark.parametrize("command", ["build relu", "malformed"])
@pytest.mark.parametrize("user", ["reader", "unknown"])
def test_a_non_member_without_write_permission_gets_no_reply(bot, github, capsys, command, user):
    assert bot(event(f"/kernel-bot {command}", user, association="CONTRIBUTOR")) == 0
    assert "is ignored: its author has no write permission" in capsys.readouterr().out
    assert github.requests == github.sent("GET", "/permission")


def test_a_failed_permission_request_posts_nothing_for_a_non_member(bot, github, capsys):
    github.fail("GET", "permission", Response(502), times=9)
    assert bot(event("/kernel-bot build relu", association="NONE")) == 1
    assert "HTTP 502" in capsys.readouterr().err
    assert github.sent("POST") == []


@pytest.mark.parametrize(("content", "cause"), [([], "not an issue_comment"), ({}, "the key 'repository' is missing")])
def test_a_bad_event_file_is_named(bot, capsys, content, cause):
    with pytest.raises(SystemExit):
        bot(content)
    assert re.search(rf"event\.json cannot be read: .*{cause}", capsys.readouterr().err)


def test_a_dry_run_prints_the_reply_and_sends_nothing(bot, github, tmp_path, capsys):
    options = ["--dry-run", "--checkout", str(write(tmp_path / "checkout", FILES))]
    assert bot(event(f"/kernel-bot merge-and-upload {' '.join(BACKENDS)}"), *options) == 0
    assert "Dispatched (15):" in capsys.readouterr().out
    assert main(["bot", *options, "--comment", "/kernel-bot release relu", "--permission", "write"]) == 1
    assert "needs admin permission" in capsys.readouterr().out
    assert github.requests == []


def test_runs_as_the_action_runs_it_without_torch(github, tmp_path):
    (tmp_path / "event.json").write_text(json.dumps(event("/kernel-bot build nothing")))
    command = [sys.executable, "-X", "importtime", "-m", "bot", "--event", tmp_path / "event.json"]
    result = subprocess.run(command, cwd=Path(tilewright.__file__).parent, capture_output=True, text=True)
    assert "there is no kernel `nothing`" in github.reply
    assert (result.returncode, result.stdout.strip()) == (1, github.reply)
    assert "torch" not in result.stderr
