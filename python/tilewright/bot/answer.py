"""Answers one comment: a reaction, the checks, any merge, and the dispatches."""

import secrets
from contextlib import suppress

from .command import USAGE, Command, parse_command
from .follow import publish_status
from .host import Comment, Host, HostError
from .plan import Plan, RefusalError, make_plan
from .reply import Build, Reply, as_code
from .routing import AUDIT

_HUB = "https://huggingface.co/kernels"


def answer(host: Host, comment: Comment) -> tuple[int, Reply]:
    """Returns the reply and its id. Nothing is dispatched unless the whole command is sound."""
    with suppress(HostError):  # The reply says more than the reaction would.
        host.acknowledge(comment)

    reply = Reply(comment.created_at)
    try:
        command = _parse(comment.text)
        reply.facts = {"Command": comment.text, "Mode": command.mode.title}
        plan = make_plan(host, comment, command)
    except (RefusalError, HostError) as error:
        reply.failure = as_code(error) if isinstance(error, HostError) else str(error)
        return host.post_reply(comment.pull_request, reply.with_state()), reply

    reply.facts |= _facts(command, plan)
    reply.skipped, reply.commit, reply.is_dispatching = plan.skipped, plan.commit, True
    reply_id = host.post_reply(comment.pull_request, reply.with_state())
    try:
        if command.mode.source == "merge":
            reply.commit = plan.pull.merged_as or host.merge(plan.pull, plan.settings.merge_method)
            reply.merge_result = f"{'already ' if plan.pull.merged_as else ''}merged as `{reply.commit}`"
    except HostError as error:
        reply.failure = f"the merge failed: {as_code(error)}"
    else:
        reply.builds = _dispatch_all(host, command, plan, reply.commit, reply_id)
        if all(build.dispatch_error for build in reply.builds):
            reply.failure = "no workflow could be dispatched."
    reply.is_dispatching = False
    return reply_id, reply


def _parse(text: str) -> Command:
    try:
        return parse_command(text)
    except ValueError as error:
        raise RefusalError(f"{error}.\n\nUsage: `{USAGE}`") from error


def _target_branch(command: Command, plan: Plan) -> str:
    """Empty if the builder is to choose."""
    return command.branch or (f"pr-{plan.pull.number}" if command.mode.source == "pull request" else "")


def _facts(command: Command, plan: Plan) -> dict[str, str]:
    workflows = [*(route.workflow for route in plan.routes), *[AUDIT] * command.mode.audits]
    return {
        "Target branch": _target_branch(command, plan) or "each kernel's version",
        "Default branch SHA" if command.mode.source == "default branch" else "PR head SHA": plan.commit,
        "Workflows": ", ".join(dict.fromkeys(workflow.file for workflow in workflows)),
    }


def _dispatch_all(host: Host, command: Command, plan: Plan, commit: str, reply_id: int) -> list[Build]:
    mode, number = command.mode, str(plan.pull.number)
    owner = plan.settings.staging if mode.upload == "staging" else plan.settings.release
    shared = {"mode": "release", "repo_prefix": owner, "head_sha": commit}
    shared |= {"pr_number": number} if mode.source == "pull request" else {}
    shared |= {"target_branch": branch} if (branch := _target_branch(command, plan)) else {}
    shared |= {"bot_comment_id": str(reply_id)} if mode.upload else {"upload": "false"}

    def send(kernel: str, workflow: str, status_context: str, inputs: dict[str, str]) -> Build:
        key = f"pr{number}-{kernel or 'security'}-{workflow}-{secrets.token_hex(6)}"
        build = Build(kernel, workflow, key, status_context, f"{_HUB}/{owner}/{kernel}" if mode.upload else "")
        try:
            host.dispatch(workflow, inputs | {"dispatch_key": key})
        except HostError as error:
            build.dispatch_error, build.state, build.is_over = str(error)[:100], "not_dispatched", True
        publish_status(host, commit, build)
        return build

    builds = [
        send(
            route.kernel,
            route.workflow.file,
            route.status_context,
            shared | {"kernel_name": route.kernel, "backends": ",".join(route.backends)},
        )
        for route in plan.routes
    ]
    if mode.audits:
        builds.append(send("", AUDIT.file, AUDIT.name, {"pr_number": number, "head_sha": commit}))
    return builds
