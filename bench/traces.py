"""Reads request lengths from a trace in the format of Azure's public LLM inference traces."""

import csv
import re
from pathlib import Path

from batonserve.errors import BatonError

_COLUMNS = ("contexttokens", "generatedtokens")


def read_lengths(path: Path, limit: int) -> list[tuple[int, int]]:
    """The first `limit` requests, as (prompt tokens, output tokens). Lines above the header are skipped."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise BatonError(f"Cannot read the trace {path} as UTF-8 text: {error}") from None
    start, separator, columns = _find_header(path, lines)
    lengths = []
    for number, line in enumerate(lines[start:], start + 1):
        cells = _cells(line, separator)
        if not any(cells):
            continue
        counts = [re.fullmatch(r"([1-9]\d{0,8})(?:[.,]0{1,2})?", cells[c]) if c < len(cells) else None for c in columns]
        if not (counts[0] and counts[1]):
            raise BatonError(f"{path}, line {number}: ContextTokens and GeneratedTokens must be positive integers.")
        lengths.append((int(counts[0][1]), int(counts[1][1])))
        if len(lengths) == limit:
            break
    if not lengths:
        raise BatonError(f"{path} has a header and no requests.")
    return lengths


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[int]]:
    for number, line in enumerate(lines[:20], 1):
        for separator in ",;\t|":
            names = [re.sub(r"[\W_]", "", cell).lower() for cell in _cells(line, separator)]
            if all(column in names for column in _COLUMNS):
                return number, separator, [names.index(column) for column in _COLUMNS]
    raise BatonError(f"{path} has no header with the columns ContextTokens and GeneratedTokens.")


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:4096]], delimiter=separator, skipinitialspace=True))]
