"""The `baton` command. Each subcommand imports what it needs, so that help is quick and `bench` needs no Ray."""

import json
import os
import shlex
import signal
import sys
import time
import urllib.request
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from batonserve.bench import cli as bench
from batonserve.cluster.flags import AsJson, with_settings
from batonserve.errors import BatonError
from batonserve.settings import Settings, make_settings

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(bench.app, name="bench")
_console = Console(markup=False, highlight=False, soft_wrap=True)
_KEY_VARIABLE = "BATON_API_KEY"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@app.command()
@with_settings(name for name in Settings.model_fields if name != "model")
def serve(
    given: dict[str, Any], model: Annotated[str | None, typer.Argument(help="A hub name or a folder.")] = None
) -> None:
    """Serve a model from prefill and decode pools on this machine, until Ctrl-C."""
    given = {"api_key": os.environ.get(_KEY_VARIABLE) or None} | given
    settings = make_settings(**given | ({"model": model} if model else {}))
    from batonserve.cluster.local import check_before_download, local_cluster
    from batonserve.engine.plan import make_plan

    for number in _STOP_SIGNALS:
        signal.signal(number, _interrupt_once)
    try:
        check_before_download(settings)
        _console.print(f"Model: {settings.model}")
        with local_cluster(make_plan(settings), _console.print) as wait:
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
            url = f"http://{f'[{host}]' if ':' in host else host}:{settings.port}"
            _await_health(url)
            _console.print(f"\nReady at {url}. Ctrl-C stops it. Try:\n\n{_example(url, settings)}\n")
            wait()
            raise BatonError("Ray has stopped.")
    except KeyboardInterrupt:
        _console.print("Stopped.")


@app.command()
def status(
    url: Annotated[str, typer.Option(help="The cluster's address.")] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, typer.Option(help="The cluster's API key.", envvar=_KEY_VARIABLE)] = None,
    as_json: AsJson = False,
) -> None:
    """Show a running cluster's workers."""
    try:
        cluster = _get(f"{url.rstrip('/').removesuffix('/v1')}/v1/cluster", api_key)
    except (OSError, ValueError) as error:
        if getattr(error, "code", None) == 401:
            raise BatonError(f"The cluster at {url} needs its API key, as --api-key or ${_KEY_VARIABLE}.") from None
        raise BatonError(f"No cluster answers at {url}: {error}") from None
    if as_json:
        print(json.dumps(cluster, indent=2))
        return
    table = Table("worker", "role", "load, ms", "running", "waiting", "blocks", "prefilled", "generated", box=None)
    table.columns[0].no_wrap = True
    for w in cluster["workers"]:
        counts = (
            w["running"],
            w["waiting"],
            f"{w['blocks_held']}/{w['blocks_total']}",
            w["prefill_tokens"],
            w["generated_tokens"],
        )
        table.add_row(w["id"], w["role"], f"{w['load_score']:.0f}", *map(str, counts))
    _console.print(
        f"{cluster['model']}: {'exact' if cluster['exact'] else 'not exact'}, registry in {cluster['registry']}"
    )
    _console.print(table)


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


def _get(url: str, api_key: str | None = None) -> Any:
    request = urllib.request.Request(url)
    if api_key:
        request.add_unredirected_header("Authorization", f"Bearer {api_key}")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10) as response:
        return json.load(response)


def _await_health(url: str) -> None:
    deadline = time.monotonic() + 60
    while True:
        try:
            _get(f"{url}/health")
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise BatonError(f"The replicas started, but {url}/health fails: {error}") from None
            time.sleep(0.2)


def _example(url: str, settings: Settings) -> str:
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    body = json.dumps({"model": settings.served_model_name or settings.model, "messages": messages, "max_tokens": 64})
    key = f' -H "Authorization: Bearer ${_KEY_VARIABLE}"' if settings.api_key else ""
    target = shlex.quote(f"{url}/v1/chat/completions")
    return f"curl {target} -H 'Content-Type: application/json'{key} -d {shlex.quote(body)}"
