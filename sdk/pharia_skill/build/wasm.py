"""Just enough of WebAssembly's binary format to rewrite one module and to write another."""

from collections.abc import Iterable, Iterator
from enum import IntEnum

HEADER = b"\0asm\x01\0\0\0"


class Section(IntEnum):
    CUSTOM = 0
    TYPE = 1
    IMPORT = 2
    FUNCTION = 3
    EXPORT = 7
    CODE = 10


class External(IntEnum):
    FUNCTION = 0
    TABLE = 1
    MEMORY = 2
    GLOBAL = 3
    TAG = 4


class Op(IntEnum):
    UNREACHABLE = 0x00
    BLOCK = 0x02
    LOOP = 0x03
    IF = 0x04
    TRY = 0x06
    CATCH = 0x07
    THROW = 0x08
    RETHROW = 0x09
    END = 0x0B
    BR_TABLE = 0x0E
    CALL = 0x10
    DELEGATE = 0x18
    CATCH_ALL = 0x19
    SELECT = 0x1B
    SELECT_TYPED = 0x1C
    LOCAL_GET = 0x20
    GLOBAL_GET = 0x23
    I32_CONST = 0x41
    F32_CONST = 0x43
    F64_CONST = 0x44
    PREFIX = 0xFC


class Reader:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.position = 0

    def __bool__(self) -> bool:
        return self.position < len(self.data)

    def byte(self) -> int:
        self.position += 1
        return self.data[self.position - 1]

    def take(self, count: int) -> bytes:
        self.position += count
        return self.data[self.position - count : self.position]

    def number(self) -> int:
        """An unsigned LEB128. It skips a signed one just as well."""
        value = shift = 0
        while (byte := self.byte()) & 0x80:
            value |= (byte & 0x7F) << shift
            shift += 7
        return value | byte << shift

    def sized(self) -> bytes:
        return self.take(self.number())

    def since(self, start: int) -> bytes:
        return self.data[start : self.position]


def number(value: int) -> bytes:
    rest, low = divmod(value, 0x80)
    return bytes([low | 0x80]) + number(rest) if rest else bytes([low])


def sized(content: bytes) -> bytes:
    return number(len(content)) + content


def vector(items: Iterable[bytes]) -> bytes:
    items = list(items)
    return number(len(items)) + b"".join(items)


def sections(module: bytes) -> Iterator[tuple[int, bytes]]:
    reader = Reader(module[len(HEADER) :])
    while reader:
        yield reader.byte(), reader.sized()


def module(sections: Iterable[tuple[int, bytes]]) -> bytes:
    return HEADER + b"".join(bytes([kind]) + sized(content) for kind, content in sections)
