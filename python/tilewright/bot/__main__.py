"""`tilewright bot`, without the rest of Tilewright."""

import argparse

from . import command_line

parser = argparse.ArgumentParser(prog="bot", description=command_line.__doc__)
command_line.add_arguments(parser)
try:
    raise SystemExit(command_line.run(parser.parse_args()))
except argparse.ArgumentError as error:
    parser.error(str(error))
