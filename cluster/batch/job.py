"""Runs a batch from its input to its ordered output."""

import asyncio
import contextlib
import datetime
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from batonserve.cluster.batch import bodies, results
from batonserve.cluster.batch.answers import Answerer, has_own_date
from batonserve.cluster.batch.consistency import Consistency
from batonserve.cluster.batch.index import Index
from batonserve.cluster.batch.input_file import BadLine, RequestLine, read_lines
from batonserve.cluster.batch.options import BatchOptions
from batonserve.cluster.batch.output_file import OutputFile, open_output
from batonserve.cluster.batch.progress import ProgressBar, Tally, say
from batonserve.cluster.batch.resume import take_up
from batonserve.cluster.batch.retries import Retrier, Unserved
from batonserve.cluster.batch.server import Server
from batonserve.errors import BatonError

_SHOWN_ERRORS = 3


async def run_batch(
    source: Path, target: Path, options: BatchOptions, serving: AbstractAsyncContextManager[Server]
) -> Tally:
    """The server is started only once both files have passed their checks."""
    if not source.exists():
        raise BatonError(f"Cannot read {source}: there is no such file.")
    with (
        _one_error(target),
        open_output(target, source) as output,
        contextlib.closing(Index(output.index_path, options.reorder)) as index,
    ):
        _read_input(source, index, options.seed)
        consistency = Consistency(index, output, options.allow_changes, say)
        began = take_up(output, index, consistency.witnesses, source)
        if began and options.date not in (None, began):
            raise BatonError(f"The batch in {target} has the date {began}. Leave --date out to resume it.")
        date = began or options.date or datetime.datetime.now(datetime.UTC).date()
        job = _Job(index, output, consistency, options, date)
        if began:
            say(f"Resuming: {job.tally.resumed:,} of {index.lines:,} lines are done.")
        async with serving as server:
            await job.run(server)
        output.finish(index.results())
        return job.tally


def _read_input(source: Path, index: Index, seed: int) -> None:
    for number, line in read_lines(source, seed):
        index.add(number, line)
    if not index.lines:
        raise BatonError(f"{source} is empty.")
    first = index.first_line()
    if isinstance(first, BadLine) and not index.requests:
        raise BatonError(f"No line of {source} is a request in OpenAI's batch format. {first.message}")


@contextlib.contextmanager
def _one_error(target: Path) -> Iterator[None]:
    """Tasks fail in groups, and the first has the cause."""
    try:
        try:
            yield
        except ExceptionGroup as group:
            first: Exception = group
            while isinstance(first, ExceptionGroup):
                first = first.exceptions[0]
            raise first from None
    except (OSError, sqlite3.OperationalError) as error:
        raise BatonError(f"Cannot go on with {target}: {error}.") from None


class _Job:
    def __init__(
        self, index: Index, output: OutputFile, consistency: Consistency, options: BatchOptions, date: datetime.date
    ) -> None:
        self.tally = Tally(index.lines, index.count_final())
        self._index = index
        self._output = output
        self._consistency = consistency
        self._options = options
        self._date = date
        self._unserved = ""  # the cause, for the last line that was left without a result

    async def run(self, server: Server) -> None:
        retrier = Retrier(server, self._options.retry_seconds, say)
        template_date = None if await has_own_date(retrier, server.model) else self._date
        answerer = Answerer(retrier, bodies.Defaults(server.model, self._options.priority, template_date), self._date)
        self._consistency.check_settings(server.settings)
        await self._consistency.check_witnesses(answerer, server.concurrency)
        self._consistency.store_settings(server.settings)
        await self._run_pending(answerer, server.concurrency)
        if left := self.tally.lines - self.tally.done:
            raise BatonError(f"The server kept failing {left:,} of the lines, which have no result. {self._unserved}")
        if self.tally.answered and (retrier.was_interrupted or server.has_live_adapters):
            await self._consistency.check_witnesses(answerer, server.concurrency)

    async def _run_pending(self, answerer: Answerer, concurrency: int) -> None:
        """A line begins as soon as any other ends."""
        pending = self._index.pending()
        bar = ProgressBar(self.tally)

        async def take_turns() -> None:
            for number in pending:
                await self._run_line(number, answerer)
                bar.update()

        with bar.shown():
            async with asyncio.TaskGroup() as group:
                for _ in range(min(concurrency, self.tally.lines - self.tally.done)):
                    group.create_task(take_turns())
                    await asyncio.sleep(0)

    async def _run_line(self, number: int, answerer: Answerer) -> None:
        line = self._index.line(number)
        if isinstance(line, BadLine):
            self._record(number, results.unanswered(line, self._date))
            return await asyncio.sleep(0)  # a long run of these must not hold up the replies
        try:
            self._record(number, await self._answer(number, line, answerer))
        except Unserved as error:
            self._unserved = f"Line {number}: {error}"

    async def _answer(self, number: int, line: RequestLine, answerer: Answerer) -> results.Result:
        status, reply = await answerer.ask(line)
        if status == 200:
            self._consistency.check_fingerprint(reply)
            self._consistency.witnesses.note(number, line)
            prompt, cached, generated = bodies.count_tokens(reply)
            self.tally.prompt_tokens += prompt
            self.tally.cached_tokens += cached
            self.tally.generated_tokens += generated
            if not self._options.prompt_tokens_details:
                bodies.forget_cache_hits(reply)
        return results.answered(line, self._date, status, reply)

    def _record(self, number: int, result: results.Result) -> None:
        text = result.encode()
        earlier = self._index.result(number)
        if not earlier or self._output.read(earlier) != text:
            self._index.set_result(number, self._output.append(text), result.is_final)
        if not result.error:
            self.tally.answered += 1
            return
        self.tally.failed += 1
        if self.tally.failed <= _SHOWN_ERRORS:
            place = f"Line {number}: " if result.response else ""
            say(f"{place}{result.error.message:.500}")
