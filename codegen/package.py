"""What a package says of its model beside the Program, as records and as the tables of `ix/package.h`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from . import cpp
from .dtypes import DTYPES


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    device: int
    rank: int
    mutated: bool


@dataclass(frozen=True)
class Storage:
    offset: int
    nbytes: int
    device: int
    checksum: int


@dataclass(frozen=True)
class Constant:
    storage: int
    offset: int  # in bytes
    dtype: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Call:
    name: str
    overload: str
    function: str
    arguments: str
    results: str
    outs: int = 0


@dataclass(frozen=True)
class Package:
    target: str
    cpu_features: str
    driver_library: str
    torch_library: str
    in_spec: str
    out_spec: str
    outputs: int
    tf32: bool
    inputs: Sequence[Input]
    storages: Sequence[Storage]
    constants: Sequence[Constant]
    names: Sequence[tuple[str, int]]
    calls: Sequence[Call]
    natives: Sequence[tuple[str, bytes]]


def _row(*fields: object) -> str:
    return "{" + ", ".join(map(_field, fields)) + "}"


def _field(value: object) -> str:
    if isinstance(value, bytes):  # C++ as it stands
        return value.decode()
    return cpp.string(value) if isinstance(value, str) else str(value).lower()


def print_tables(package: Package, first_image: int) -> str:
    """It follows the wrapper's text. The native kernels' libraries are the images from `first_image` on."""
    images = [f"image{first_image + index}" for index in range(len(package.natives))]
    layouts, constants = [0], []
    for each in package.constants:
        where = f"layouts + {len(layouts)}".encode()
        constants.append(_row(each.storage, each.offset, DTYPES[each.dtype].code, len(each.sizes), where))
        layouts += [*each.sizes, *each.strides]
    tables = {
        "InputInfo": [_row(x.name, DTYPES[x.dtype].code, x.device, x.rank, x.mutated) for x in package.inputs],
        "StorageInfo": [_row(x.offset, x.nbytes, x.device, b"%dull" % x.checksum) for x in package.storages],
        "ConstantInfo": constants,
        "NameInfo": [_row(*each) for each in package.names],
        "CallInfo": [_row(*dataclasses.astuple(each)) for each in package.calls],
        "NativeInfo": [
            _row(key, name.encode(), len(data)) for (key, data), name in zip(package.natives, images, strict=True)
        ],
    }
    text = ["#include <ix/package.h>", *(f"IX_EMBED({name});" for name in images)]
    text.append(f"static const Word layouts[] = {_row(*layouts)};")
    for kind, rows in tables.items():
        text += [f"static const {kind} each{kind}[] = {{", *(f"  {row}," for row in rows), "  {},", "};"]
    plain = [value for value in vars(package).values() if isinstance(value, str | int)]
    spans = (f"{{each{kind}, {len(rows)}}}".encode() for kind, rows in tables.items())
    return "\n".join([*text, f"const Package ix::package = {_row(*plain, *spans)};", ""])
