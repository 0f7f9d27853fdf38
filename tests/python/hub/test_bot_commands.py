"""The grammar of `/kernel-bot`."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilewright.bot.command import MODES, Command, is_addressed_to_bot, parse_command
from tilewright.bot.selection import BACKENDS

KERNELS = st.sampled_from(["relu", "flash-attn2", "A_1"])
SCOPES = st.none() | st.lists(st.sampled_from(BACKENDS), min_size=1, max_size=3)


@given(
    st.sampled_from(list(MODES)),
    st.lists(st.tuples(KERNELS, SCOPES), min_size=1, max_size=6),
    st.none() | st.from_regex(r"[0-9a-f]{40}", fullmatch=True),
    st.sampled_from([None, "v2", "try/a.b-c"]),
    st.sampled_from([" ", "   "]),
)
def test_reads_back_any_sound_command(name, items, commit, branch, space):
    words = [kernel + (f"[{','.join(scope)}]" if scope else "") for kernel, scope in items]
    words += (["--commit", commit] if commit else []) + (["--branch", branch] if branch else [])
    scopes = {kernel: [scope for other, scope in items if other == kernel] for kernel, _ in items}
    united = {kernel: None if None in lists else set().union(*lists) for kernel, lists in scopes.items()}
    assert parse_command(space.join(["", "/kernel-bot", name, *words]) + "\r\n") == Command(
        name, united, commit, branch
    )


PIECES = st.sampled_from([" ", " ", "relu", "[", "]", "cpu", ",", "--branch", "--commit", "-", ".", "/"])


@given(st.lists(PIECES | PIECES | PIECES | st.text(max_size=2), max_size=10))
def test_any_text_is_refused_or_harmless(pieces):
    try:
        command = parse_command("/kernel-bot build " + "".join(pieces))
    except ValueError as error:
        assert not re.search(r"[@$&|\n]", str(error))
        assert str(error).count("`") % 2 == 0
    else:
        assert command.kernels
        assert all(re.fullmatch(r"\w[\w./-]*", word, re.ASCII) for word in [*command.kernels, command.branch or "x"])
        assert all(scope is None or scope <= set(BACKENDS) for scope in command.kernels.values())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "the command is missing"),
        ("biuld relu", "`biuld` is not a command"),
        ("build", "needs at least one kernel"),
        ("build --branch x", "needs at least one kernel"),
        ("build relu[]", "an empty backend"),
        ("build relu[cpu,]", "an empty backend"),
        ("build relu[cpu, cuda]", "with no spaces"),
        ("build relu[gpu]", "the unknown backend `gpu`"),
        ("build ../relu", "not of the form"),
        ("build relu --branch", "`--branch` is out of place"),
        ("build --branch x relu", "`--branch` is out of place"),
        ("build relu --branch --upload", "not a branch name"),
        ("build relu --branch a/../b", "not a branch name"),
        ("build relu --commit abc1234", "all 40 digits"),
        ("build relu\nthanks", "a second line"),
        ("build $(id)", "the character U+0024"),
        ("build " + "x" * 1007, "at most 1024 characters"),
    ],
)
def test_names_the_cause(text, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        parse_command(f"/kernel-bot {text}")


def test_only_the_first_word_addresses_the_bot():
    assert is_addressed_to_bot(" /kernel-bot\n")
    assert not any(map(is_addressed_to_bot, ["", "/kernel-botany", "try /kernel-bot build relu", "> /kernel-bot"]))
