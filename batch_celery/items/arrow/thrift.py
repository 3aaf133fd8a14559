"""Thrift's compact protocol, in which a Parquet file's footer is written. Fields are known only by their numbers."""

from __future__ import annotations

from io import BytesIO
from typing import Any, TypeAlias

Struct: TypeAlias = dict[int, list[Any]]
"""The type code and the value of each field. The value of a list is the same pair, for all of its elements."""

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_FIXED_SIZES = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}


def decode(data: bytes) -> Struct:
    return _read_struct(BytesIO(data))


def encode(struct: Struct) -> bytes:
    data, previous = bytearray(), 0
    for number, (kind, value) in struct.items():
        step, previous = number - previous, number
        data += bytes([step << 4 | kind]) if 0 < step < 16 else bytes([kind]) + _encoded(_I16, number)
        if kind not in (_TRUE, _FALSE):
            data += _encoded(kind, value)
    return bytes(data) + b"\0"


def _encoded(kind: int, value: Any) -> bytes:
    if kind in (_I16, _I32, _I64):
        return _varint(value << 1 ^ value >> 63)
    if kind == _BINARY:
        return _varint(len(value)) + bytes(value)
    if kind in (_LIST, _SET):
        inner, elements = value
        head = bytes([min(len(elements), 15) << 4 | inner]) + (_varint(len(elements)) if len(elements) >= 15 else b"")
        return head + b"".join(_encoded(inner, each) for each in elements)
    # A struct may have been encoded already.
    return value if isinstance(value, bytes) else encode(value)


def _varint(number: int) -> bytes:
    data = bytearray()
    while number > 127:
        data.append(number & 127 | 128)
        number >>= 7
    data.append(number)
    return bytes(data)


def _read_struct(source: BytesIO) -> Struct:
    struct, number = {}, 0
    while head := source.read(1)[0]:
        step, kind = divmod(head, 16)
        number = number + step if step else _read(source, _I16)
        struct[number] = [kind, None if kind in (_TRUE, _FALSE) else _read(source, kind)]
    return struct


def _read(source: BytesIO, kind: int) -> Any:
    if kind in (_I16, _I32, _I64):
        number = _read_varint(source)
        return number >> 1 ^ -(number & 1)
    if kind == _BINARY:
        return source.read(_read_varint(source))
    if kind in (_LIST, _SET):
        count, inner = divmod(source.read(1)[0], 16)
        return [inner, [_read(source, inner) for _ in range(count if count < 15 else _read_varint(source))]]
    return _read_struct(source) if kind == _STRUCT else source.read(_FIXED_SIZES[kind])


def _read_varint(source: BytesIO) -> int:
    number = shift = 0
    while (byte := source.read(1)[0]) > 127:
        number |= (byte & 127) << shift
        shift += 7
    return number | byte << shift
