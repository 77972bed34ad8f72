"""Element types: the code that stands for each in generated C++, and its width."""

from typing import NamedTuple


class DType(NamedTuple):
    code: int  # equal to torch's ScalarType, whose values are part of its stable ABI
    itemsize: int


DTYPES = {
    "uint8": DType(0, 1),
    "int8": DType(1, 1),
    "int16": DType(2, 2),
    "int32": DType(3, 4),
    "int64": DType(4, 8),
    "float16": DType(5, 2),
    "float32": DType(6, 4),
    "float64": DType(7, 8),
    "complex32": DType(8, 4),
    "complex64": DType(9, 8),
    "complex128": DType(10, 16),
    "bool": DType(11, 1),
    "bfloat16": DType(15, 2),
    "float8_e5m2": DType(23, 1),
    "float8_e4m3fn": DType(24, 1),
    "float8_e5m2fnuz": DType(25, 1),
    "float8_e4m3fnuz": DType(26, 1),
    "uint16": DType(27, 2),
    "uint32": DType(28, 4),
    "uint64": DType(29, 8),
    "float8_e8m0fnu": DType(44, 1),
    "float4_e2m1fn_x2": DType(45, 1),
}
