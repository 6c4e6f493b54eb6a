"""The `baton` command. Each subcommand imports what it needs, so that help is quick and `bench` needs no Ray."""

import contextlib
import json
import os
import secrets
import shlex
import signal
import sys
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from batonserve.bench import cli as bench
from batonserve.cluster.admin_key import find_key, stored_key
from batonserve.cluster.client import Client, Refusal
from batonserve.cluster.flags import AsJson, with_settings
from batonserve.errors import BatonError
from batonserve.settings import Settings, make_settings

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(bench.app, name="bench")
_console = Console(markup=False, highlight=False, soft_wrap=True)
_KEY_VARIABLE = "BATON_API_KEY"
_ADMIN_VARIABLE = "BATON_ADMIN_KEY"
_VARIABLES = {"api_key": _KEY_VARIABLE, "admin_key": _ADMIN_VARIABLE, "cluster_secret": "BATON_CLUSTER_SECRET"}
_LOCAL = "http://127.0.0.1:8000"
Url = Annotated[str, typer.Option(help="The cluster's address.")]
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@app.command()
@with_settings(name for name in Settings.model_fields if name != "model")
def serve(
    given: dict[str, Any], model: Annotated[str | None, typer.Argument(help="A hub name or a folder.")] = None
) -> None:
    """Serve a model from prefill and decode pools on this machine, until Ctrl-C."""
    given = {name: os.environ[variable] for name, variable in _VARIABLES.items() if os.environ.get(variable)} | given
    drawn = {name: secrets.token_urlsafe(32) for name in ("admin_key", "cluster_secret") if name not in given}
    settings = make_settings(**drawn | given | ({"model": model} if model else {}))
    from batonserve.cluster.local import check_before_download, local_cluster
    from batonserve.engine.plan import make_plan

    for number in _STOP_SIGNALS:
        signal.signal(number, _interrupt_once)
    try:
        check_before_download(settings)
        _console.print(f"Model: {settings.model}")
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        url = f"http://{f'[{host}]' if ':' in host else host}:{settings.port}"
        with contextlib.ExitStack() as running:
            if "admin_key" in drawn:
                _console.print(f"Admin key: in {running.enter_context(stored_key(url, drawn['admin_key']))}")
            wait = running.enter_context(local_cluster(make_plan(settings), _console.print))
            Client(url).await_health(60)
            _console.print(f"\nReady at {url}. Ctrl-C stops it. Try:\n\n{_example(url, settings)}\n")
            wait()
            raise BatonError("Ray has stopped.")
    except KeyboardInterrupt:
        _console.print("Stopped.")


@app.command()
def status(
    url: Url = _LOCAL,
    api_key: Annotated[str | None, typer.Option(help="The cluster's API key.", envvar=_KEY_VARIABLE)] = None,
    as_json: AsJson = False,
) -> None:
    """Show a running cluster's workers."""
    try:
        cluster = Client(url, api_key or find_key(url)).cluster()
    except Refusal as refusal:
        if refusal.status == 401:
            raise BatonError(f"The cluster at {url} needs its API key, as --api-key or ${_KEY_VARIABLE}.") from None
        raise
    if as_json:
        print(json.dumps(cluster, indent=2))
        return
    table = Table("worker", "state", "load, ms", "running", "waiting", "blocks", "prefilled", "generated", box=None)
    table.columns[0].no_wrap = True
    for w in cluster["workers"]:
        counts = (
            w["running"],
            w["waiting"],
            f"{w['blocks_held']}/{w['blocks_total']}",
            w["prefill_tokens"],
            w["generated_tokens"],
        )
        table.add_row(w["id"], w["state"], f"{w['load_score']:.0f}", *map(str, counts))
    _console.print(
        f"{cluster['model']}: {'exact' if cluster['exact'] else 'not exact'}, registry in {cluster['registry']}"
    )
    _console.print(table)


@app.command()
def drain(
    worker: Annotated[str, typer.Argument(help="Its id, as `baton status` shows it.")],
    undo: Annotated[bool, typer.Option("--undo", help="Let it take requests again.")] = False,
    url: Url = _LOCAL,
    admin_key: Annotated[
        str | None, typer.Option(help="Default: the one that `baton serve` stored.", envvar=_ADMIN_VARIABLE)
    ] = None,
) -> None:
    """Move a worker's requests to others, with their KV, and send it no more. It can then be stopped at no cost."""
    if not (key := admin_key or find_key(url)):
        raise BatonError(f"No admin key is stored for {url}. Give --admin-key or ${_ADMIN_VARIABLE}.")
    client = Client(url, key)
    client.drain(worker, not undo)
    _console.print(f"{worker} is {'ready' if undo else client.await_drained(worker)}.")


def main() -> None:
    try:
        app(prog_name="baton")
    except BatonError as error:
        sys.exit(f"baton: {error}")


def _interrupt_once(*_: object) -> None:
    """A second Ctrl-C must not cut the clean-up short."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _example(url: str, settings: Settings) -> str:
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    body = json.dumps({"model": settings.served_model_name or settings.model, "messages": messages, "max_tokens": 64})
    key = f' -H "Authorization: Bearer ${_KEY_VARIABLE}"' if settings.api_key else ""
    target = shlex.quote(f"{url}/v1/chat/completions")
    return f"curl {target} -H 'Content-Type: application/json'{key} -d {shlex.quote(body)}"
