"""Reads request traces: Azure's CSV files, and the JSON lines of Mooncake and of Baton's request log, or an array."""

import csv
import itertools
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from batonserve.errors import BatonError

_COLUMNS = ("ContextTokens", "GeneratedTokens")
_MOST_TITLE_LINES = 20
_MOST_TOKENS = 10**9
_Count = Annotated[int, msgspec.Meta(ge=1, le=_MOST_TOKENS)]
_GROUPED = re.compile(r"\d{1,3}(?P<mark>[,.'\u2019\s])\d{3}(?:(?P=mark)\d{3})*(?:(?!(?P=mark))[.,]0+)?")
"""A whole number with marks between its thousands."""
_DATES = ("%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y")
_CLOCKS = ("%H:%M:%S.%f", "%H:%M:%S", "%I:%M:%S %p")
_BEYOND_MICROSECONDS = re.compile(r"(?<=\.\d{6})\d+")
_CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_JSON_START = re.compile(r"^[ \t]*(\{|\[\s*\{)", re.MULTILINE)
_JSON_TOKEN = re.compile(r"[^\s,]")


@dataclass(frozen=True)
class Arrival:
    prompt: int
    output: int
    seconds: float = 0.0
    """After the first request."""
    prefixes: tuple[int, ...] = ()
    """Equal ids mean equal runs of the prompt."""
    conversation: int | None = None
    """Its prompt follows the prompts and answers of the earlier requests with this number."""


class _MooncakeRow(msgspec.Struct):
    timestamp: float
    input_length: _Count
    output_length: _Count
    hash_ids: tuple[Annotated[int, msgspec.Meta(ge=0)], ...] = ()
    version: Literal[1] = 1


def read_trace(path: Path, limit: int | None, timed: bool = False) -> list[Arrival]:
    """The first `limit` requests, with their times only if `timed`."""
    return read_dated_trace(path, limit, timed)[1]


def read_dated_trace(path: Path, limit: int | None, timed: bool = True) -> tuple[float, list[Arrival]]:
    """The first request's Unix time, and the requests. Lines above the header or the data are skipped."""
    try:
        text = _CODE_FENCE.sub("", path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError) as error:
        raise BatonError(f"Cannot read the trace {path} as UTF-8 text: {error}") from None
    if not text.strip():
        raise BatonError(f"The trace {path} is empty.")
    top = "\n".join(text.split("\n", _MOST_TITLE_LINES)[:_MOST_TITLE_LINES])
    opening = _JSON_START.search(top)
    rows = _mooncake(path, text, opening.start(1)) if opening else _azure(path, text.splitlines(), timed)
    if not (arrivals := list(itertools.islice(rows, limit))):
        raise BatonError(f"{path} has a header and no requests.")
    if timed:  # a log is in the order in which requests ended
        arrivals.sort(key=lambda arrival: arrival.seconds)
    first = arrivals[0].seconds
    return first, [
        Arrival(a.prompt, a.output, round(a.seconds - first, 6) if timed else 0.0, a.prefixes) for a in arrivals
    ]


def _mooncake(path: Path, text: str, start: int) -> Iterator[Arrival]:
    for index, (position, value) in enumerate(_json_values(path, text, start), 1):
        try:
            row = msgspec.convert(value, _MooncakeRow, strict=False)
            if not math.isfinite(row.timestamp):
                raise ValueError("timestamp must be a number of milliseconds")
        except (msgspec.ValidationError, ValueError) as error:
            number = text.count("\n", 0, position) + 1
            raise BatonError(f"{path}, line {number}, request {index}: {error}.") from None
        yield Arrival(row.input_length, row.output_length, row.timestamp / 1e3, row.hash_ids)


def _json_values(path: Path, text: str, position: int) -> Iterator[tuple[int, object]]:
    """Each value and where it starts, be they in an array or one after another."""
    decoder = json.JSONDecoder()
    in_array = text[position] == "["
    position += in_array
    while found := _JSON_TOKEN.search(text, position):
        if in_array and found[0] == "]":
            in_array = False
            position = found.end()
            continue
        try:
            value, position = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            raise BatonError(f"{path} is not valid JSON: {error}.") from None
        yield found.start(), value
    if in_array:
        raise BatonError(f"{path} ends within its JSON array.")


def _azure(path: Path, lines: list[str], timed: bool) -> Iterator[Arrival]:
    start, separator, names = _find_header(path, lines)
    if timed and "timestamp" not in names:
        raise BatonError(f"{path} has no column TIMESTAMP.")
    for number, line in enumerate(lines[start:], start + 1):
        cells = _cells(line, separator)
        if not any(cells):
            continue
        where = f"{path}, line {number}"
        if any(cells[len(names) :]):
            raise BatonError(
                f"{where} has {len(cells)} cells, and the header has {len(names)}. "
                f"Put a cell that has {separator!r} in quotes."
            )
        row = dict(zip(names, cells, strict=False))
        prompt, output = (_count(row.get(name.lower(), ""), separator, f"{where}: {name}") for name in _COLUMNS)
        yield Arrival(prompt, output, read_time(row.get("timestamp", ""), f"{where}: TIMESTAMP") if timed else 0.0)


def _count(cell: str, separator: str, where: str) -> int:
    """Where commas part the cells, a comma within one groups thousands. Elsewhere it may be a decimal mark."""
    grouped = _GROUPED.fullmatch(cell)
    if not grouped:
        digits = cell.replace(",", ".")
    elif re.fullmatch(r"\d+\.\d{3}" if separator == "," else r"\d+[.,]\d{3}", cell):
        raise BatonError(f"{where} is {cell!r}, which could be thousands or a fraction. Write it in digits alone.")
    else:
        digits = cell.replace(grouped["mark"], "").replace(",", ".")
    with suppress(ValueError):
        count = float(digits)
        if count.is_integer() and 1 <= count <= _MOST_TOKENS:
            return int(count)
    raise BatonError(f"{where} is {cell!r:.40}, and must be a whole number from 1 to {_MOST_TOKENS}.")


def read_time(cell: str, where: str) -> float:
    """As Unix time. One that names no zone is in UTC."""
    try:
        moment = datetime.fromisoformat(cell.upper().replace("/", "-"))
    except ValueError:
        moment = _spreadsheet_time(cell, where)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _spreadsheet_time(cell: str, where: str) -> datetime:
    readings = set()
    for date, clock in itertools.product(_DATES, _CLOCKS):
        with suppress(ValueError):
            readings.add(datetime.strptime(_BEYOND_MICROSECONDS.sub("", cell), f"{date} {clock}").replace(tzinfo=UTC))
    if len(readings) != 1:
        doubt = "could have the day or the month first" if readings else "is not a time"
        raise BatonError(f"{where} {cell!r:.40} {doubt}. Write it like 2024-01-31 13:45:00.5.")
    return readings.pop()


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], 1):
        for separator in ",;\t|":
            names = [re.sub(r"[\W_]", "", cell).lower() for cell in _cells(line, separator)]
            if all(column.lower() in names for column in _COLUMNS):
                return number, separator, names
    raise BatonError(f"{path} has no header with the columns ContextTokens and GeneratedTokens, and no JSON objects.")


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:4096]], delimiter=separator, skipinitialspace=True))]
