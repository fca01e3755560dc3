"""Run a command on the stand-in GPU."""

import argparse
import os

from tests.gpu.stand_in import environment
from tests.gpu.stand_in.cards import CARDS

parser = argparse.ArgumentParser(prog="python -m tests.gpu.stand_in", description=__doc__)
parser.add_argument("--card", choices=CARDS, default="h100")
parser.add_argument("--values", action="store_true", help="compute, exchange bytes, and look for races")
parser.add_argument("command", nargs=argparse.REMAINDER)
options = parser.parse_args()
if not options.command:
    parser.error("give a command to run")

try:
    os.execvpe(options.command[0], options.command, environment(options.card, options.values))
except OSError as error:
    parser.error(f"cannot run {options.command[0]}: {error.strerror}")
