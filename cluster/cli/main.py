"""The `baton` command. Each subcommand imports what it needs, so that help is quick and `bench` needs no Ray."""

import contextlib
import functools
import json
import logging
import secrets
import shlex
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from batonserve import __version__
from batonserve.bench import cli as bench
from batonserve.bench.simulator import cli as bench_plan
from batonserve.cluster.cli import admin_commands
from batonserve.cluster.cli.batch_command import BatchCommand, batch
from batonserve.cluster.cli.client import Client
from batonserve.cluster.cli.credentials import state_folder, stored_certificate, stored_key
from batonserve.cluster.cli.flags import ServeCommand, with_settings
from batonserve.cluster.cli.serve_arguments import read_arguments
from batonserve.cluster.local.processes import cluster_folder, stop_signals
from batonserve.cluster.log_files import LogFile
from batonserve.errors import BatonError
from batonserve.settings import Settings, check_settings, from_environment, make_settings

_transcript = logging.Logger("transcript")
"""What `baton serve` says, for its log file alone."""
_transcript.addHandler(logging.NullHandler())

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _baton(
    version: Annotated[
        bool, typer.Option("--version", "-v", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Serve language models so that an answer never depends on what the cluster is doing."""


@app.command(cls=ServeCommand)
def serve(context: typer.Context) -> None:
    """Serve a model from prefill and decode pools on this machine, until Ctrl-C.

    MODEL is a hub name, a folder or a GGUF file. The flags of `vllm serve` are taken too: see docs/vllm.md.
    """
    arguments = read_arguments(context.args)
    given = from_environment() | arguments.given
    drawn = {name: secrets.token_urlsafe(32) for name in ("admin_key", "cluster_secret") if name not in given}
    settings = check_settings(drawn | given, arguments.problems)
    settings = _keep_log(settings)
    from batonserve.cluster.local.launcher import check_before_download
    from batonserve.cluster.local.supervisor import Supervisor
    from batonserve.cluster.local.tls import own_certificate

    for number in stop_signals():
        signal.signal(number, _interrupt_once)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    certificate = own_certificate(settings)
    url = f"{'https' if certificate else 'http'}://{f'[{host}]' if ':' in host else host}:{settings.port}"
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as running:
        check_before_download(settings)
        _say(f"Model: {settings.model}")
        if settings.log_dir:
            _say(f"Logs: in {settings.log_dir}")
        if "seed" in settings.model_fields_set and settings.load_format != "dummy":
            _say("--seed is for dummy weights. An answer can be repeated with the `seed` of its own request.")
        folder = running.enter_context(cluster_folder())
        if "admin_key" in drawn:
            _say(f"Admin key: in {running.enter_context(stored_key(url, drawn['admin_key']))}")
        running.enter_context(stored_certificate(url, certificate))
        drive = functools.partial(_drive, settings, folder, Client(url, certificate=certificate))
        Supervisor(settings, folder, _say).run(drive, running.close)
    _say("Stopped.")


@app.command()
@with_settings(
    ["revision", "download_dir", "quantization", "checkpoint_layout", "dtype", "device", "backend", "cpu_threads"]
)
def quantize(
    given: dict[str, Any],
    model: Annotated[str, typer.Argument(help="A hub name, a folder or a GGUF file.")],
    output: Annotated[Path, typer.Argument(help="The folder to write.")],
    text: Annotated[Path | None, typer.Option(help="UTF-8 text to calibrate on.")] = None,
    tokens: Annotated[int, typer.Option(min=128, max=2**22, help="How much of it to read.")] = 8192,
) -> None:
    """Write a quantised checkpoint, calibrated on a text."""
    from batonserve.engine.calibration import quantize_model
    from batonserve.models.loading.quantized.formats import FORMATS

    settings = make_settings(**given | {"model": model, "load_format": "auto"})
    if settings.quantization not in FORMATS:
        raise BatonError(f"Give --quantization: one of {', '.join(FORMATS)}.")
    quantize_model(settings, text, tokens, output, _say)


# After the commands above, since the help lists them in this order.
app.command(cls=BatchCommand)(batch)
app.command()(bench_plan.plan)
app.add_typer(admin_commands.app)
app.add_typer(bench.app, name="bench")


def main() -> None:
    try:
        app(prog_name="baton")
    except BatonError as error:
        _transcript.error("%s", error)
        sys.exit(f"baton: {error}")


def _drive(settings: Settings, folder: Path, client: Client, report: Callable[[str], None]) -> None:
    from batonserve.cluster.local.launcher import start_cluster
    from batonserve.cluster.text_only_imports import import_transformers_without_torch
    from batonserve.engine.config import make_engine_config

    engine_config = make_engine_config(settings)
    import_transformers_without_torch()
    from batonserve.cluster.text_formats import announce_formats  # only now, since transformers takes seconds to import

    announce_formats(engine_config, _say)
    wait = start_cluster(engine_config, folder, _say, report)
    client.await_health(60)
    _say(f"\nReady at {client.url}. Ctrl-C stops it. Try:\n\n{_example(client.url, settings)}\n")
    wait()
    raise BatonError("Ray's raylet has stopped answering.")


def _say(line: str) -> None:
    """The signal that starts a drain may also have ended the terminal, or the reader of a pipe."""
    _transcript.info("%s", line.strip())
    with contextlib.suppress(OSError):
        print(line, flush=True)


def _keep_log(settings: Settings) -> Settings:
    """Gives the settings with the folder for the logs. The default one is left out where nothing can be written."""
    folder = settings.log_dir or str(state_folder().absolute() / "logs")
    try:
        _transcript.addHandler(LogFile(folder, "serve"))
    except OSError as error:
        if settings.log_dir:
            raise BatonError(f"Cannot write to --log-dir: {error}") from None
        _say(f"No log files are kept: {error}. Name a folder with --log-dir.")
        return settings
    return settings.model_copy(update={"log_dir": folder})


def _interrupt_once(*_: object) -> None:
    """A second Ctrl-C must not cut the clean-up short."""
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _example(url: str, settings: Settings) -> str:
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    body = json.dumps({"model": settings.model_names[0], "messages": messages, "max_tokens": 64})
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' if settings.api_key or settings.api_keys_file else ""
    target = shlex.quote(f"{url}/v1/chat/completions")
    trust = f" --cacert {shlex.quote(settings.ssl_certfile)}" if settings.ssl_certfile else ""
    return f"curl {target}{trust} -H 'Content-Type: application/json'{key} -d {shlex.quote(body)}"
