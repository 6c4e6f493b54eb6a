"""Takes up what earlier runs have left in the output, and makes sure that nothing of another batch is mixed in."""

import datetime
from pathlib import Path

from batonserve.cluster.batch.consistency import Witnesses
from batonserve.cluster.batch.index import Index
from batonserve.cluster.batch.input_file import RequestLine
from batonserve.cluster.batch.output_file import OutputFile
from batonserve.cluster.batch.results import Saved, read_saved
from batonserve.errors import BatonError

_CURE = "Name another output, or delete this one to begin again."


def take_up(output: OutputFile, index: Index, witnesses: Witnesses, source: Path) -> datetime.date | None:
    """Enter the output's results in the index. Gives their date, or None if there are none.

    An error whose line has since been mended or removed is dropped. An answer never is.
    """
    date = None
    is_related = False
    for place, (span, text) in enumerate(output.lines(), 1):
        saved = read_saved(text)
        if not saved:
            raise BatonError(f"{output.path} exists, and its line {place} is not a result of `baton batch`. {_CURE}")
        if date not in (None, saved.date):
            raise BatonError(f"{output.path} has the results of two batches, of {date} and {saved.date}. {_CURE}")
        date = saved.date
        number = index.number_of(saved.digest)
        if not number:
            namesake = index.number_named(saved.result.custom_id or "")
            if not saved.result.error:
                raise _changed_input(output.path, source, saved, namesake)
            is_related |= bool(namesake)
            continue
        is_related = True
        index.set_result(number, span, saved.result.is_final)
        line = index.line(number)
        if isinstance(line, RequestLine) and not saved.result.error:
            witnesses.note(number, line)
    if date and not is_related:
        raise BatonError(f"{output.path} has the results of another input than {source}. {_CURE}")
    return date


def _changed_input(output: Path, source: Path, saved: Saved, number: int | None) -> BatonError:
    if number:
        cause = f"but to another request than line {number} of {source}, or under another --seed"
    else:
        cause = f"and {source} has no such request"
    return BatonError(f"{output} has an answer for the custom_id {saved.result.custom_id!r:.100}, {cause}. {_CURE}")
