"""`python -m inductor_ext`."""

import argparse
import collections
import json
import sys

from .errors import OptionError, PackageError

_KINDS = {
    "graph": "compiled graphs",
    "wrapper": "wrappers",
    "binary": "GPU kernels",
    "kernel": "GPU kernels",
    "kernels": "CPU kernels",
    "native": "native overrides",
    **dict.fromkeys(("choice", "fastest"), "timings"),
}


def _doctor(arguments: argparse.Namespace) -> int:
    from . import doctor

    return doctor.main(arguments.run)


def _cache(arguments: argparse.Namespace) -> int:
    from .inductor import store, workers

    cache, limit = workers.cache(), store.size_limit()
    store.unpack_parcels(cache)
    if arguments.clear or arguments.action == "clear":
        cache.trim(-1, spare_seconds=float("-inf"))
    sizes = collections.defaultdict(list)
    for path, status in cache.files():
        sizes[_KINDS.get(path.name.replace("_", "-").partition("-")[0], "built once")].append(status.st_size)
    print(cache.root)
    for kind, each in sorted(sizes.items()):
        print(f"{kind:<18}{len(each):>6} files {sum(each) / 2**20:>9.1f} MB")
    print(f"{sum(map(sum, sizes.values())) / 2**20:.1f} MB in use, of at most {limit / 2**20:.0f} MB")
    return 0


def _inspect(arguments: argparse.Namespace) -> int:
    from .package import archive, inspection

    with archive.opened(arguments.package) as package:
        print(json.dumps(package.manifest, indent=1) if arguments.json else inspection.describe(package.manifest))
    return 0


def _include(arguments: argparse.Namespace) -> int:
    from .wrappers.build import INCLUDE

    print(INCLUDE)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser("python -m inductor_ext")
    commands = parser.add_subparsers(required=True, dest="command")
    checks = commands.add_parser("doctor", help="report on this machine, and say what to do about anything missing")
    checks.add_argument("--run", action="store_true", help="also compile a model on each device and compare with eager")
    checks.set_defaults(function=_doctor)
    cache = commands.add_parser("cache", help="show the cache folder, or empty it")
    cache.add_argument("action", nargs="?", type=str.lower, choices=["show", "clear"], default="show")
    cache.add_argument("--clear", action="store_true", help="the same as the action")
    cache.set_defaults(function=_cache)
    inspect = commands.add_parser("inspect", help="describe a .pt2 package, without running any of its code")
    inspect.add_argument("package")
    inspect.add_argument("--json", action="store_true", help="print its whole manifest")
    inspect.set_defaults(function=_inspect)
    include = commands.add_parser("include", help="print the folder that has the C and C++ headers")
    include.set_defaults(function=_include)
    arguments = parser.parse_args()
    try:
        return int(arguments.function(arguments))
    except (OptionError, PackageError, OSError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    sys.exit(main())
