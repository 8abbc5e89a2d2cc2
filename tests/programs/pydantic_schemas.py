"""Prints a schema and a value as Pydantic writes them, and changes to the value that Pydantic refuses."""

import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address, IPv6Address
from re import Pattern
from typing import Annotated, Any, Literal
from uuid import UUID, uuid4

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, ValidationError


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    puppies: list["Dog"] = []


class Order(BaseModel):
    model_config = ConfigDict(extra="forbid", regex_engine="python-re")

    id: UUID
    day: date
    placed: datetime
    opens: time
    takes: timedelta
    price: Decimal
    page: HttpUrl
    ip4: IPv4Address
    ip6: IPv6Address
    search: Pattern[str]
    color: Annotated[str, Field(pattern=r"(?i)^#[a-f0-9]{6}\Z")]
    password: Annotated[str, Field(pattern=r"^(?=.*\d)(?=.*[a-z]).{8,}(?<!\d)$")]
    counts: dict[Annotated[str, Field(pattern=r"^(?!_)\w+$")], int]
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    point: tuple[int, str]
    note: Annotated[Any, Field(json_schema_extra={"widget": "wide"})] = None


order = Order(
    id=uuid4(),
    day=date(2028, 2, 29),
    placed=datetime(2028, 2, 29, 9, 30, 0, 5, UTC),
    opens=time(9, 30),
    takes=timedelta(days=400, hours=1, seconds=0.5),
    price=Decimal("12.50"),
    page="https://example.com/a?b=c",
    ip4="192.0.2.1",
    ip6="2001:db8::1",
    search="(a)\\1",
    color="#A0b1C2",
    password="open5esame",
    counts={"sheep": 3},
    pet=Dog(kind="dog", puppies=[Dog(kind="dog")]),
    point=(1, "a"),
).model_dump(mode="json")
wrong = {
    "id": "42",
    "day": "2027-02-29",
    "placed": "yesterday",
    "opens": "25:00:00",
    "takes": "a while",
    "page": "example com",
    "ip4": "192.0.2.256",
    "ip6": "2001:::1",
    "color": "#a0b1cg",
    "password": "opensesame5",
    "counts": {"sheep": "many"},
    "pet": {"kind": "cow"},
}
for key, value in wrong.items():
    try:
        Order.model_validate(order | {key: value})
    except ValidationError:
        continue
    raise SystemExit(f"Pydantic takes {value!r} for {key}")
print(json.dumps({"schema": Order.model_json_schema(), "right": order, "wrong": wrong}))
