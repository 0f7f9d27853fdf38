"""The `tilewright` command. Each sub-command is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
from collections.abc import Sequence

from . import bench, bot, build, check, info, mask, variants

COMMANDS = {
    "bench": bench,
    "bot": bot,
    "build": build,
    "check": check,
    "info": info,
    "mask": mask,
    "variants": variants,
}
# These import the packages of an extra, and only when they run.
_EXTRAS = {"bot": "bot", "build": "hub", "variants": "hub"}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one sub-command and returns its exit status."""
    parser = argparse.ArgumentParser(prog="tilewright", description="Programmable transformer kernels for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        return int(COMMANDS[arguments.command].run(arguments))
    except argparse.ArgumentError as error:
        commands.choices[arguments.command].error(str(error))
    except ModuleNotFoundError as error:
        if arguments.command not in _EXTRAS:
            raise
        parser.exit(2, f"tilewright: {error}. Run: pip install 'tilewright[{_EXTRAS[arguments.command]}]'\n")
    except KeyboardInterrupt:
        return 130
