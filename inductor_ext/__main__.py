"""`python -m inductor_ext`."""

import argparse
import sys

from . import doctor


def main() -> int:
    parser = argparse.ArgumentParser("python -m inductor_ext")
    commands = parser.add_subparsers(required=True, dest="command")
    checks = commands.add_parser("doctor", help="report on this machine, and say what to do about anything missing")
    checks.add_argument("--run", action="store_true", help="also compile a model on each device and compare with eager")
    return doctor.main(parser.parse_args().run)


if __name__ == "__main__":
    sys.exit(main())
