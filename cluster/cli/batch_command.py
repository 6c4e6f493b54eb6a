"""The command `baton batch`."""

import asyncio
import datetime
import signal
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from batonserve.cluster.batch.options import LOW_PRIORITY, RETRY_SECONDS, BatchOptions
from batonserve.cluster.batch.progress import Tally, say
from batonserve.cluster.cli.admin_commands import ApiKey
from batonserve.cluster.cli.serve_arguments import read_arguments
from batonserve.cluster.local.open_files import raise_open_files_limit
from batonserve.cluster.local.processes import stop_signals
from batonserve.errors import BatonError
from batonserve.given_settings import as_flag
from batonserve.sampling_params import LAST_PRIORITY
from batonserve.settings import Settings, check_settings

_WITH_URL = {"model", "seed", "max_concurrency"}
"""The settings that are the batch's own."""
_INTERRUPTED = 130


class BatchCommand(TyperCommand):
    """Leaves the words that it does not know in `context.args`, for `read_arguments`."""

    allow_extra_args = True
    ignore_unknown_options = True

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["MODEL", "IN.jsonl", "OUT.jsonl", "[OPTIONS]"]


def batch(
    context: typer.Context,
    url: Annotated[str | None, typer.Option(help="A running cluster's address. Default: load MODEL here.")] = None,
    api_key: ApiKey = None,
    priority: Annotated[
        int, typer.Option(min=0, max=LAST_PRIORITY, metavar="N", help="Of its requests. Others have 0, and go first.")
    ] = LOW_PRIORITY,
    retry_seconds: Annotated[
        int, typer.Option(min=0, metavar="N", help="How long to keep trying a server that fails.")
    ] = RETRY_SECONDS,
    date: Annotated[
        datetime.datetime | None,
        typer.Option(formats=["%Y-%m-%d"], help="For chat templates and `created`. Default: the day it began, in UTC."),
    ] = None,
    reorder: Annotated[bool, typer.Option(help="Run the lines that share a prefix together.")] = True,
    enable_prompt_tokens_details: Annotated[
        bool, typer.Option("--enable-prompt-tokens-details", help="Keep cached_tokens, which differs between runs.")
    ] = False,
    allow_changes: Annotated[
        bool, typer.Option("--allow-changes", help="Go on even if the model or its settings have changed.")
    ] = False,
    input_file: Annotated[Path | None, typer.Option("-i", "--input-file", help="IN, as vLLM takes it.")] = None,
    output_file: Annotated[Path | None, typer.Option("-o", "--output-file", help="OUT, as vLLM takes it.")] = None,
) -> None:
    """Answer a file of requests in OpenAI's batch format. After a kill, the same command resumes.

    --max-concurrency N is the number of lines under way, and --seed N gives other samples to the lines without a seed.
    Without --url it takes the other settings of `baton serve` too. See docs/batch.md.
    """
    from batonserve.cluster.batch.job import run_batch

    named = [input_file, output_file]
    arguments = read_arguments(context.args, "batch", operands=named.count(None))
    operands = list(map(Path, arguments.operands))
    if len(operands) < named.count(None) or "model" not in arguments.given:
        raise BatonError("Give MODEL IN.jsonl OUT.jsonl, and then the options.")
    source, target = (path or operands.pop(0) for path in named)
    settings = check_settings(arguments.given, arguments.problems)
    options = BatchOptions(
        seed=settings.seed,
        date=date and date.date(),
        priority=priority,
        retry_seconds=retry_seconds,
        reorder=reorder,
        prompt_tokens_details=enable_prompt_tokens_details,
        allow_changes=allow_changes,
    )
    try:
        tally = _run_until_stopped(run_batch(source, target, options, _serving(settings, url, api_key)))
    except KeyboardInterrupt:
        say("Stopped. The same command resumes.")
        raise typer.Exit(_INTERRUPTED) from None
    say(_summary(tally, target))
    if tally.failed == tally.lines:
        raise BatonError("Every line has failed.")


def _serving(settings: Settings, url: str | None, api_key: str | None) -> AbstractAsyncContextManager[Any]:
    if url is None:
        from batonserve.cluster.batch.local import local_server

        return local_server(settings, say)
    from batonserve.cluster.batch.remote import remote_server

    if others := sorted(settings.model_fields_set - _WITH_URL):
        raise BatonError(f"With --url the cluster's own settings hold. Leave out {', '.join(map(as_flag, others))}.")
    raise_open_files_limit(settings)
    is_chosen = "max_concurrency" in settings.model_fields_set
    return remote_server(url, api_key, settings.model, settings.max_concurrency if is_chosen else None)


def _run_until_stopped(work: Coroutine[None, None, Tally]) -> Tally:
    """Each stop signal is a Ctrl-C. asyncio's own would wait for a download or a long input to end."""
    handlers = {number: signal.signal(number, _interrupt) for number in stop_signals()}
    try:
        return asyncio.run(work)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def _summary(tally: Tally, target: Path) -> str:
    earlier = f"{tally.resumed:,} from earlier runs, " if tally.resumed else ""
    summary = f"{target} has {tally.lines:,} lines: {earlier}{tally.answered:,} answered, {tally.failed:,} failed."
    if not tally.prompt_tokens:
        return summary
    hits = f"{tally.cached_tokens / tally.prompt_tokens:.1%} of them from the prefix cache"
    return f"{summary}\n{tally.prompt_tokens:,} prompt tokens, {hits}, and {tally.generated_tokens:,} generated."
