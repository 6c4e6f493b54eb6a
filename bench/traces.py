"""Reads request traces: Azure's CSV files, and the JSON lines of Mooncake and of Baton's request log."""

import csv
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from batonserve.errors import BatonError

_COLUMNS = ("contexttokens", "generatedtokens")
_Count = Annotated[int, msgspec.Meta(ge=1, le=10**9)]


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
    """The first `limit` requests, with their times only if `timed`. Lines above the header or the data are skipped."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise BatonError(f"Cannot read the trace {path} as UTF-8 text: {error}") from None
    start = next((index for index, line in enumerate(lines[:20]) if line.lstrip().startswith("{")), None)
    rows = _azure(path, lines, timed) if start is None else _mooncake(path, lines, start)
    if not (arrivals := list(itertools.islice(rows, limit))):
        raise BatonError(f"{path} has a header and no requests.")
    if timed:  # a log is in the order in which requests ended
        arrivals.sort(key=lambda arrival: arrival.seconds)
    first = arrivals[0].seconds
    return [Arrival(a.prompt, a.output, round(a.seconds - first, 6) if timed else 0.0, a.prefixes) for a in arrivals]


def _mooncake(path: Path, lines: list[str], start: int) -> Iterator[Arrival]:
    for number, line in enumerate(lines[start:], start + 1):
        if line.strip():
            try:
                row = msgspec.json.decode(line, type=_MooncakeRow, strict=False)
            except (msgspec.DecodeError, RecursionError) as error:
                raise BatonError(f"{path}, line {number}: {error}.") from None
            if not math.isfinite(row.timestamp):
                raise BatonError(f"{path}, line {number}: timestamp must be a number of milliseconds.")
            yield Arrival(row.input_length, row.output_length, row.timestamp / 1e3, row.hash_ids)


def _azure(path: Path, lines: list[str], timed: bool) -> Iterator[Arrival]:
    start, separator, names = _find_header(path, lines)
    if timed and "timestamp" not in names:
        raise BatonError(f"{path} has no column TIMESTAMP.")
    for number, line in enumerate(lines[start:], start + 1):
        row = dict(zip(names, _cells(line, separator), strict=False))
        if not any(row.values()):
            continue
        prompt, output = (re.fullmatch(r"([1-9]\d{0,8})(?:[.,]0{1,2})?", row.get(name, "")) for name in _COLUMNS)
        if not (prompt and output):
            raise BatonError(f"{path}, line {number}: ContextTokens and GeneratedTokens must be positive integers.")
        yield Arrival(int(prompt[1]), int(output[1]), _time(row.get("timestamp", ""), path, number) if timed else 0.0)


def _time(text: str, path: Path, number: int) -> float:
    try:
        moment = datetime.fromisoformat(text.upper().replace("/", "-"))
    except ValueError:
        raise BatonError(f"{path}, line {number}: TIMESTAMP {text!r:.40} is not like 2024-01-31 13:45:00.5.") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:20], 1):
        for separator in ",;\t|":
            names = [re.sub(r"[\W_]", "", cell).lower() for cell in _cells(line, separator)]
            if all(column in names for column in _COLUMNS):
                return number, separator, names
    raise BatonError(f"{path} has no header with the columns ContextTokens and GeneratedTokens, and no JSON lines.")


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:4096]], delimiter=separator, skipinitialspace=True))]
