"""A package's manifest as text. None of its code is run."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def _value(described: Mapping[str, Any]) -> str:
    if "dtype" not in described:
        return f"always {described['value']!r}" if "value" in described else f"the number {described['number']}"
    shape = ", ".join(map(str, described["shape"]))
    return f"{described['dtype']}[{shape}] on {described['device']}" + ", written" * described.get("mutated", False)


def _section(title: str, lines: Iterable[str]) -> Iterator[str]:
    for index, line in enumerate(list(lines) or ["none"]):
        yield f"  {title * (not index):<12}{line}"


def _lines(manifest: Mapping[str, Any]) -> Iterator[str]:
    built = ", ".join(f"{name} {version}" for name, version in manifest["built_with"].items())
    yield f"format {manifest['format']}, built with {built}"
    needs = "standalone" if manifest["standalone"] else "needs libtorch"
    weights = f"{manifest['weight_bytes'] / 2**20:.1f} MB of weights"
    yield f"target {manifest['target']} on {manifest['machine']}, {needs}, {weights}"
    for name, model in manifest["models"].items():
        yield f"model {name}"
        yield from _section("inputs", (f"{each['name']}: {_value(each)}" for each in model["inputs"]))
        ranges = (
            f"{size} from {low}" + f" to {high}" * (high is not None) for size, (low, high) in model["ranges"].items()
        )
        yield from _section("sizes", ranges)
        yield from _section("outputs", map(_value, model["outputs"]))
        yield from _section("constants", [str(len(model["constants"]))])
        for title in ("kernels", "ops", "overrides"):
            yield from _section(title, model[title])
        yield from _section("processor", [" ".join(model["cpu_features"]) or "any"])


def describe(manifest: Mapping[str, Any]) -> str:
    """A name from the file cannot steer the terminal."""
    return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in _lines(manifest))
