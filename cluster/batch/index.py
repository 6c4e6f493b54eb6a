"""A batch's lines, their order and the places of their results. It is on disk, so that memory stays flat.

Each run builds it anew from the input and the output, so it need not survive a kill.
"""

import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from batonserve.cluster.batch.input_file import BadLine, Line, RequestLine, bad_line

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA locking_mode = EXCLUSIVE;
CREATE TABLE lines (number INTEGER PRIMARY KEY, digest TEXT UNIQUE, line BLOB);
CREATE TABLE names (custom_id BLOB PRIMARY KEY, number INTEGER) WITHOUT ROWID;
CREATE TABLE queue (place BLOB, number INTEGER, PRIMARY KEY (place, number)) WITHOUT ROWID;
CREATE TABLE results (number INTEGER PRIMARY KEY, start INTEGER, size INTEGER, is_final INTEGER);
BEGIN;
"""
"""Every query follows a key, so SQLite sorts nothing in memory or in a temporary folder."""
_DECODER = msgspec.msgpack.Decoder(Line)


class Span(NamedTuple):
    """Of a result in the output."""

    start: int
    size: int


class Index:
    def __init__(self, path: Path, reorder: bool) -> None:
        path.unlink(missing_ok=True)
        self.lines = 0
        self.requests = 0
        self._reorder = reorder
        self._database = sqlite3.connect(path, isolation_level=None)
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def add(self, number: int, line: Line) -> None:
        """Of the requests with one custom_id, only the first is run."""
        if isinstance(line, RequestLine) and (first := self.number_named(line.custom_id)):
            line = bad_line(number, line.custom_id, "duplicate_custom_id", f"Line {first} has the same custom_id.")
        place = b""
        if isinstance(line, RequestLine):
            self._database.execute("INSERT INTO names VALUES (?, ?)", (line.custom_id.encode(), number))
            self.requests += 1
            place = line.order if self._reorder else b""
        self._database.execute(
            "INSERT INTO lines VALUES (?, ?, ?)", (number, line.digest, msgspec.msgpack.encode(line))
        )
        self._database.execute("INSERT INTO queue VALUES (?, ?)", (place, number))
        self.lines += 1

    def line(self, number: int) -> Line:
        (encoded,) = self._database.execute("SELECT line FROM lines WHERE number = ?", (number,)).fetchone()
        line: RequestLine | BadLine = _DECODER.decode(encoded)
        return line

    def first_line(self) -> Line:
        return self.line(self._number("SELECT min(number) FROM lines") or 0)

    def number_of(self, digest: str) -> int | None:
        return self._number("SELECT number FROM lines WHERE digest = ?", digest)

    def number_named(self, custom_id: str) -> int | None:
        return self._number("SELECT number FROM names WHERE custom_id = ?", custom_id.encode())

    def set_result(self, number: int, span: Span, is_final: bool) -> None:
        self._database.execute("REPLACE INTO results VALUES (?, ?, ?, ?)", (number, *span, is_final))

    def result(self, number: int) -> Span | None:
        row = self._database.execute("SELECT start, size FROM results WHERE number = ?", (number,)).fetchone()
        return row and Span(*row)

    def results(self) -> Iterator[Span]:
        """In the input's order."""
        return map(Span._make, self._database.execute("SELECT start, size FROM results ORDER BY number"))

    def count_final(self) -> int:
        return self._number("SELECT count(*) FROM results WHERE is_final") or 0

    def pending(self) -> Iterator[int]:
        """The lines without a final result, in the order in which they are to be run."""
        for (number,) in self._database.execute("SELECT number FROM queue ORDER BY place, number"):
            if not self._number("SELECT is_final FROM results WHERE number = ?", number):
                yield number

    def _number(self, query: str, *values: object) -> int | None:
        row = self._database.execute(query, values).fetchone()
        return row[0] if row else None
