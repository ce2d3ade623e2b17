"""Just enough of WebAssembly's binary format to read and rewrite components and modules."""

from collections.abc import Iterable, Iterator
from enum import IntEnum

HEADER = b"\0asm\x01\0\0\0"
COMPONENT_HEADER = b"\0asm\x0d\0\x01\0"


class Malformed(ValueError):
    """The message is a clause about the file, such as "it is damaged"."""


class SectionId(IntEnum):
    CUSTOM = 0
    TYPE = 1
    IMPORT = 2
    FUNCTION = 3
    TABLE = 4
    MEMORY = 5
    GLOBAL = 6
    EXPORT = 7
    CODE = 10
    TAG = 13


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
    I64_CONST = 0x42
    F32_CONST = 0x43
    F64_CONST = 0x44
    PREFIX = 0xFC


class ByteReader:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.position = 0

    def __bool__(self) -> bool:
        return self.position < len(self.data)

    def byte(self) -> int:
        return self.take(1)[0]

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > len(self.data):
            raise Malformed("it is cut off or damaged")
        return self.data[self.position - count : self.position]

    def number(self) -> int:
        """An unsigned LEB128 of up to 64 bits. It skips a signed one just as well."""
        value = 0
        for shift in range(0, 64, 7):
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise Malformed("it is damaged")

    def sized(self) -> bytes:
        return self.take(self.number())

    def since(self, start: int) -> bytes:
        return self.data[start : self.position]


def check_component(content: bytes) -> None:
    """Raises `Malformed` unless `content` starts as a component does."""
    if not content.startswith(HEADER[:4]):
        raise Malformed("it is not WebAssembly" if content else "it is empty")
    if content.startswith(HEADER):
        raise Malformed("it is a core module, not a component")
    if not content.startswith(COMPONENT_HEADER):
        raise Malformed("its version of the component format is unknown")


def number(value: int) -> bytes:
    rest, low = divmod(value, 0x80)
    return bytes([low | 0x80]) + number(rest) if rest else bytes([low])


def sized(content: bytes) -> bytes:
    return number(len(content)) + content


def vector(items: Iterable[bytes]) -> bytes:
    items = list(items)
    return number(len(items)) + b"".join(items)


def sections(binary: bytes) -> Iterator[tuple[int, bytes]]:
    """Those of a module or of a component, each with its id."""
    reader = ByteReader(binary[len(HEADER) :])
    while reader:
        yield reader.byte(), reader.sized()


def custom_sections(binary: bytes, prefix: str) -> dict[str, bytes]:
    """Those whose names start with `prefix`, by the rest of their names."""
    found = {}
    for kind, content in sections(binary):
        if kind == SectionId.CUSTOM:
            reader = ByteReader(content)
            if (name := str(reader.sized(), "utf-8", "replace")).startswith(prefix):
                found[name.removeprefix(prefix)] = content[reader.position :]
    return found


def custom_section(name: str, content: bytes) -> bytes:
    """It may be appended to a module or a component. A runtime that does not know it skips it."""
    return bytes([SectionId.CUSTOM]) + sized(sized(name.encode()) + content)


def module(sections: Iterable[tuple[int, bytes]]) -> bytes:
    return _joined(HEADER, sections)


def component(sections: Iterable[tuple[int, bytes]]) -> bytes:
    return _joined(COMPONENT_HEADER, sections)


def _joined(header: bytes, sections: Iterable[tuple[int, bytes]]) -> bytes:
    return header + b"".join(bytes([kind]) + sized(content) for kind, content in sections)
