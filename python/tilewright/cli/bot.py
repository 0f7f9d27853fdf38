"""Answer a /kernel-bot comment on a pull request, and keep the reply up to date with its builds."""

from ..bot.command_line import add_arguments, run

__all__ = ["add_arguments", "run"]
