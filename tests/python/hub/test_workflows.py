"""This repository's own workflows and settings suit the bot."""

from pathlib import Path

import yaml

from tilewright.hub.builder.catalogue import all_kernels

from .bot_support import event
from .github_stand_in import HEAD, TIP

ROOT = Path(__file__).parents[3]


def workflow(name):
    return yaml.load((ROOT / ".github" / name).read_text(), yaml.BaseLoader)


def test_the_linux_workflow_takes_every_dispatch_for_our_kernels(bot, github):
    paths = [ROOT / ".github/kernel-bot.toml", *ROOT.glob("python/tilewright/hub/kernels/*/build.toml")]
    github.trees[HEAD] = github.trees[TIP] = {str(path.relative_to(ROOT)): path.read_bytes() for path in paths}
    declared = workflow("workflows/build.yaml")["on"]["workflow_dispatch"]["inputs"]
    github.workflows = {"build.yaml": declared}
    for command in (f"build {' '.join(all_kernels())}", "build-and-stage flash-attn2", "release flash-attn2"):
        assert bot(event(f"/kernel-bot {command}", "admin")) == 0
    assert len(github.sent("POST", "dispatches")) == len(github.dispatches) == len(all_kernels()) + 2
    required = {name for name, facts in declared.items() if facts.get("required")}
    assert all(required <= inputs.keys() for _, inputs in github.dispatches)


def test_the_bot_can_find_runs_and_hand_over():
    assert workflow("workflows/build.yaml")["run-name"].endswith("request=${{ inputs.dispatch_key }}")
    continuation = workflow("actions/kernel-bot/action.yml")["inputs"]["workflow"]["default"]
    assert workflow(f"workflows/{continuation}")["on"]["workflow_dispatch"]["inputs"].keys() == {"reply_id"}


def test_no_expression_is_pasted_into_a_script():
    jobs = [job for path in ROOT.glob(".github/workflows/*") for job in workflow(path)["jobs"].values()]
    jobs.append(workflow("actions/kernel-bot/action.yml")["runs"])
    scripts = [step["run"] for job in jobs for step in job["steps"] if "run" in step]
    assert scripts
    assert not [script for script in scripts if "${{" in script]


def test_the_approved_commit_is_built_away_from_the_token():
    jobs = workflow("workflows/build.yaml")["jobs"]
    assert jobs["build"]["steps"][0]["with"] == {"ref": "${{ inputs.head_sha }}", "persist-credentials": "false"}
    assert "secrets." not in str(jobs["build"])
    assert "head_sha" not in str(jobs["upload"])
