"""pydantic is the judge, in both directions: what it accepts can be written, and the reverse."""

import json
import math
import random
import re
from collections import deque
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Address, IPv6Interface
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pydantic as p
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, TypeAdapter

from pharia_host.config.limits import Limits
from pharia_host.constraints.lark import accepts
from pharia_host.constraints.recipe import answer_recipe, compile_here
from pharia_host.errors import InvalidRequest
from pharia_skill import JsonSchema
from pharia_skill.csi.extraction import OutputType
from tests.support.walks import walks


class Stars(IntEnum):
    ONE = 1
    FIVE = 5


class Colour(Enum):
    RED = "red"
    GREEN = "grün"


class Cash(BaseModel):
    kind: Literal["cash"] = "cash"
    amount: int


class Card(BaseModel):
    kind: Literal["visa", "amex"] = "visa"
    amount: int


class Gift(BaseModel):
    kind: Literal["gift"] = "gift"
    amount: int


class Trimmed(BaseModel, str_strip_whitespace=True):
    name: str = Field(min_length=2, max_length=5)


class Pair(NamedTuple):
    x: int
    y: bool


@dataclass
class Stay:
    arrives: date
    nights: p.PositiveInt = 1


def field(kind, **constraints):
    return Annotated[kind, Field(**constraints)]


def compiled(schema):
    return compile_here(answer_recipe(JsonSchema("test", schema=schema), Limits()))


def constraint_of(kind):
    return compiled(OutputType(kind).format.schema)


def floats(*bounds, **options):
    plain = {"allow_nan": False, "allow_infinity": False}
    return st.floats(*bounds, **plain, **options).filter(lambda x: 1e-307 < abs(x) < 1e308)


def decimals(low, high, places):
    return st.integers(low, high).map(lambda number: Decimal(number).scaleb(-places))


ZONES = st.integers(-720, 840).map(lambda minutes: timezone(timedelta(minutes=minutes)))
PAYMENT = field(Cash | Card, discriminator="kind")
EMAILS = [
    "kim@physics.example.ac.uk",
    "o'brien+news@best--shop.example.org",
    "a.b@xn--mnchen-3ya.de",
    f"info@{'long' * 15}.com",
]
URLS = [
    "https://example.org:65535/a?a[]=1&b={c}#d",
    "https://de.wikipedia.org/wiki/Müller_(Name)",
    "http://münchen.de/東京",
    "http://user:pw@[::1]:8080",
    "https://r3---sn.my_host.example.com/%20",
    "http://192.0.2.1/",
]

# Each type, with values as people write them, and perhaps a strategy for further ones.
TYPES = {
    "str": (str, ['a"\\\n\x00🦀'], st.text()),
    "int": (int, [0], st.integers(-(2**63), 2**63)),
    "bounded int": (field(int, gt=-5, le=1000, multiple_of=5), [0, 1000]),
    "float": (float, [0.0, 1e100], floats()),
    "positive float": (p.PositiveFloat, [3e-5, 6.02e23], floats(0, exclude_min=True)),
    "share": (field(float, ge=0, lt=1), [0, 3e-5], floats(0, 1, exclude_max=True)),
    "negative float": (field(float, ge=-2.5e20, lt=-1e-7), [], floats(-2.5e20, -1.1e-7)),
    "decimal": (Decimal, ["1299.50", "1E-7"], decimals(-(10**28), 10**28, 4)),
    "money": (
        field(Decimal, max_digits=6, decimal_places=2, gt=0),
        ["1299.50", "7"],
        decimals(1, 999_999, 2),
    ),
    "four digits": (field(Decimal, max_digits=4), ["0.1234", "12.34", "-1234", "0"]),
    "below one": (field(Decimal, max_digits=2, decimal_places=2), ["0.00", "0.25"]),
    "cents": (field(Decimal, multiple_of=Decimal("0.01"), ge=-1, lt=Decimal("2.5")), ["2.49"]),
    "fraction": (Fraction, ["1/3", "-2"]),
    "complex": (complex, ["1+2j", "-1.5j"]),
    "date": (date, [], st.dates()),
    "bounded date": (
        field(date, gt=date(2019, 12, 31), le=date(2026, 3, 4)),
        ["2020-01-01", "2026-03-04"],
        st.dates(date(2020, 1, 1), date(2026, 3, 4)),
    ),
    "time": (time, ["09:30"], st.times(timezones=st.none() | ZONES)),
    "datetime": (datetime, ["2026-03-04 09:30"], st.datetimes(timezones=st.none() | ZONES)),
    "naive": (p.NaiveDatetime, ["2026-03-04T09:30:00"], st.datetimes()),
    "aware": (p.AwareDatetime, [], st.datetimes(timezones=st.just(UTC) | ZONES)),
    "timedelta": (
        timedelta,
        ["PT1H5S", "P2W", "PT1.5H", "PT90M", "-P1DT0.5S"],
        st.timedeltas(timedelta(-(10**6)), timedelta(10**6)),
    ),
    "uuid": (UUID, [], st.uuids()),
    "uuid4": (p.UUID4, [], st.uuids(version=4)),
    "uuid1": (p.UUID1, [], st.uuids(version=1)),
    "ipv4": (IPv4Address, [], st.ip_addresses(v=4)),
    "ipv6": (IPv6Address, ["::ffff:192.0.2.1"], st.ip_addresses(v=6)),
    "any address": (p.IPvAnyAddress, [], st.ip_addresses()),
    "network": (IPv4Network, ["10.0.0.0/8", "192.168.1.128/25", "0.0.0.0/0"]),
    "interface": (IPv4Interface | IPv6Interface, ["10.1.2.3/8", "2001:db8::1/64"]),
    "email": (p.EmailStr, [*EMAILS, "müller@münchen.de", "用户@例子.中国", "a@مثال.مصر"]),
    "name and email": (p.NameEmail, ["Jo O'Neil <jo@example.org>", '"J. Doe" <j@example.org>']),
    "http url": (p.HttpUrl, URLS),
    "any url": (p.AnyUrl, [*URLS, "mailto:a@b.org", "git+ssh://git@host/x", "sqlite:///a.db"]),
    "file url": (p.FileUrl, ["file:///tmp/a.txt"]),
    "dsn": (p.PostgresDsn, ["postgresql+asyncpg://u:p@h1:5432,h2/db?ssl=1"]),
    "path": (Path, ["/tmp/ü b"]),
    "secret": (p.SecretStr, ["hunter2"]),
    "bytes": (bytes, ["abc"]),
    "base64": (p.Base64Bytes, ["aGk="]),
    "byte size": (p.ByteSize, [1024]),
    "word": (field(str, pattern=r"^\w{1,20}$"), ["Müller", "東京", "दिल्ली"]),
    "letters": (field(str, pattern=r"^[^\W\d_]+\s\d$"), ["Ünal\u00a0٣", "a\n1"]),
    "no word": (field(str, pattern=r"^\W[\w/]\S$"), ['"/\\']),
    "posix": (field(str, pattern=r"^[[:alpha:]]{3}$"), ["EUR"]),
    "set operation": (field(str, pattern=r"(?i)^[a-z&&[^aeiou]]{2}$"), ["Xy"]),
    "python's regex": (field(str, pattern=re.compile(r"^(?!x)\w[a\d]$", re.I)), ["ÜA"]),
    "stripped": (Trimmed, [{"name": "a b"}]),
    "enum": (Colour | Stars | None, ["grün", 5, None]),
    "int enum keys": (dict[Stars, int], [{"1": 4}, {"1": 4, "5": 0}]),
    "enum keys": (dict[Colour, bool], [{"grün": True}]),
    "int keys": (dict[field(int, ge=-3, le=20), bool], [{"20": True, "-3": False}]),
    "float keys": (dict[float, bool], [{"1.5": True}]),
    "bool keys": (dict[bool, int], [{"false": 1}]),
    "date keys": (dict[date, bool], [{"2026-03-04": True}]),
    "pattern keys": (dict[field(str, pattern=r"^\w+$"), bool], [{"Müller": True}]),
    "tagged union": (PAYMENT, [{"kind": "cash", "amount": 40}, {"kind": "amex", "amount": 1}]),
    "set": (set[str] | frozenset[Colour], [["b", "a"]], st.sets(st.text())),
    "tuple": (tuple[int, str] | tuple[bool, ...], [[1, "a"], [True]]),
    "named tuple": (Pair, [[1, True]]),
    "deque": (deque[int], [[1, 2]]),
    "dataclass": (list[Stay], [[{"arrives": "2026-03-04"}]]),
    "anything": (dict[str, Any], [{"a": [1e-7, None]}]),
}


@pytest.mark.parametrize("name", TYPES)
def test_a_value_that_validates_can_be_written(name):
    kind, examples, *strategies = TYPES[name]
    adapter, constraint = TypeAdapter(kind), constraint_of(kind)

    def check(data):
        text = json.dumps(data, ensure_ascii=False)
        adapter.validate_json(text)
        assert accepts(constraint.grammar, text), text
        assert constraint.check.fault(text) is None

    @settings(
        max_examples=25,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of(strategies))
    def check_generated(value):
        check(adapter.dump_python(value, mode="json"))

    for example in examples:
        check(example)
    if strategies:
        check_generated()


@pytest.mark.parametrize("name", TYPES)
def test_whatever_can_be_written_validates(name):
    adapter, constraint = TypeAdapter(TYPES[name][0]), constraint_of(TYPES[name][0])
    texts = walks(constraint.grammar, 20)
    assert texts
    assert not constraint.gaps
    for text in texts:
        adapter.validate_json(text)
        assert constraint.check.fault(text) is None, text


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (p.NaiveDatetime, "2026-03-04T09:30:00Z"),
        (p.AwareDatetime, "2026-03-04T09:30:00"),
        (Decimal, "$1,299.50"),
        (Decimal, 1299.5),
        (TYPES["money"][0], "0.00"),
        (TYPES["money"][0], "12995"),
        (TYPES["bounded date"][0], "2019-12-31"),
        (TYPES["bounded date"][0], "2026-03-05"),
        (p.UUID4, "123e4567-e89b-12d3-a456-426614174000"),
        (p.HttpUrl, "ftp://example.org"),
        (p.HttpUrl, "http://example.org:65536"),
        (PAYMENT, {"amount": 40}),
        (Cash | Gift, {"amount": 40}),
    ],
)
def test_a_value_that_would_be_rejected_or_misread_cannot_be_written(kind, value):
    assert not accepts(constraint_of(kind).grammar, json.dumps(value))


def test_what_cannot_be_expressed_stays_loose():
    for kind, value in [(p.PastDate, "2999-01-01"), (field(Decimal, multiple_of=3), "4")]:
        assert accepts(constraint_of(kind).grammar, json.dumps(value))
    network = constraint_of(p.IPvAnyNetwork)
    assert network.gaps == {"format"}
    assert network.check.fault('"2001:db8::/32"') is None and network.check.fault(
        '"2001:db8::1/32"'
    )


def test_an_exponent_can_be_written_exactly_when_the_number_lies_between_the_bounds():
    pick = random.Random(3)

    def numeral():
        return f"{pick.choice(['', '-'])}{pick.randint(100, 999) / 100}e{pick.randint(-12, 12)}"

    for _ in range(12):
        bounds = sorted([numeral(), numeral()], key=float)
        low, high = map(float, bounds)
        grammar = compiled({"type": "number", "minimum": low, "maximum": high}).grammar
        outside = [
            f"{math.nextafter(low, -math.inf):.16e}",
            f"{math.nextafter(high, math.inf):.16e}",
        ]
        for text in [*bounds, *outside, *(numeral() for _ in range(8))]:
            assert accepts(grammar, text) == (low <= float(text) <= high), (low, high, text)


@pytest.mark.parametrize("text", ["3e-5", "3E-05", "25e-6", "0.5e+3", "1.5e300"])
def test_an_exponent_has_its_usual_spellings(text):
    assert accepts(constraint_of(p.PositiveFloat).grammar, text)


@pytest.mark.parametrize("address", EMAILS)
def test_the_standard_email_format_takes_ordinary_addresses(address):
    constraint, text = compiled({"type": "string", "format": "email"}), json.dumps(address)
    assert accepts(constraint.grammar, text) and constraint.check.fault(text) is None


def test_a_schemas_own_pattern_is_still_ecma_262():
    assert not accepts(compiled({"type": "string", "pattern": r"^\w+$"}).grammar, '"Müller"')


@pytest.mark.parametrize("count", [63, 64])
def test_unique_items_may_use_up_all_their_values(count):
    items = {"type": "array", "uniqueItems": True, "items": {"enum": list(range(count))}}
    for schema in (items, items | {"minItems": count}):
        grammar = compiled(schema).grammar
        assert accepts(grammar, json.dumps(list(range(count))))
        assert not accepts(grammar, json.dumps([1, *range(1, count)]))


def test_a_bound_that_does_not_fit_its_format_is_refused():
    with pytest.raises(InvalidRequest, match="no ordinary decimal"):
        compiled({"type": "string", "format": "decimal", "formatMinimum": "1e999999999"})
