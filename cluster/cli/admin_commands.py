"""The commands that see and change a running cluster."""

import json
import os
import re
import shlex
import time
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from batonserve.cluster.cli.client import Client, Refusal
from batonserve.cluster.cli.credentials import find_key
from batonserve.cluster.cli.flags import AsJson
from batonserve.cluster.cli.verify.replay import Verification
from batonserve.cluster.cli.verify.saved import read_reply, read_request
from batonserve.errors import BatonError
from batonserve.messages import ORIGINAL_WEIGHTS
from batonserve.scaling import Scaling, flatten

app = typer.Typer()
config = typer.Typer(no_args_is_help=True, help="Show or change the live settings: bounds, schedules and objectives.")
app.add_typer(config, name="config")
lora = typer.Typer(no_args_is_help=True, help="Load and unload LoRA adapters. /v1/models lists them.")
app.add_typer(lora, name="lora")
Url = Annotated[str, typer.Option(help="The cluster's address.")]
ApiKey = Annotated[str | None, typer.Option(help="The cluster's API key.", envvar="BATON_API_KEY")]
AdminKey = Annotated[
    str | None, typer.Option(help="Default: the one that `baton serve` stored.", envvar="BATON_ADMIN_KEY")
]
WorkerId = Annotated[str, typer.Argument(help="Its id, as `baton status` shows it.")]
Size = Annotated[str | None, typer.Option(metavar="N|MIN..MAX", help="A fixed size, or bounds to autoscale within.")]
Mode = Annotated[
    str, typer.Option(metavar="wait|abort|keep", help="Whether answers under way finish, end at once, or go on later.")
]
Timeout = Annotated[float, typer.Option(help="Seconds for the answers under way and the workers' part.")]
_LOCAL = "http://127.0.0.1:8000"
_DIFFERS = 3
"""An exit status that no error has."""
_console = Console(markup=False, highlight=False, soft_wrap=True)


@app.command()
def status(
    url: Url = _LOCAL,
    api_key: ApiKey = None,
    watch: Annotated[bool, typer.Option("--watch", help="Show it again each second, until Ctrl-C.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a running cluster's workers, why any cannot start, and the autoscaler's last decisions."""
    cluster = _report(url, api_key, Client.cluster)
    if not watch:
        return print(json.dumps(cluster, indent=2)) if as_json else _console.print(_picture(cluster))
    with Live(console=_console, auto_refresh=False, redirect_stdout=False) as live:
        while True:
            try:
                cluster = _report(url, api_key, Client.cluster)
                shown: Group | Text = Text(json.dumps(cluster)) if as_json else _picture(cluster)
            except BatonError as error:  # an ingress may be restarting
                shown = Text(str(error))
            live.update(shown, refresh=True) if _console.is_terminal and not as_json else _console.print(shown)
            time.sleep(1)


@app.command()
def scale(
    prefill: Size = None, decode: Size = None, ingress: Size = None, url: Url = _LOCAL, admin_key: AdminKey = None
) -> None:
    """Set the pools' sizes. Workers are relabelled first, and only the difference is started or stopped."""
    changes = {}
    for name, size in {"prefill": prefill, "decode": decode, "ingress": ingress}.items():
        if size is not None:
            if not (bounds := re.fullmatch(r"\s*(\d{1,9})(?:\s*(?:\.\.|-)\s*(\d{1,9}))?\s*", size)):
                raise BatonError(f"--{name} takes a number, or bounds such as 1..4.")
            changes[name] = {"min_replicas": int(bounds[1]), "max_replicas": int(bounds[2] or bounds[1])}
    if not changes:
        raise BatonError("Give --prefill, --decode or --ingress.")
    settings = _admin(url, admin_key).config(changes)["settings"]
    for name in changes:
        least, most = settings[f"{name}.min_replicas"], settings[f"{name}.max_replicas"]
        _console.print(f"{name}: {least}" if least == most else f"{name}: autoscales from {least} to {most}")


@app.command()
def role(
    worker: WorkerId,
    role: Annotated[str, typer.Argument(metavar="prefill|decode")],
    url: Url = _LOCAL,
    admin_key: AdminKey = None,
) -> None:
    """Move one worker to the other pool, without reloading it. The ratio changes to match."""
    _console.print(f"{worker} has the role {_admin(url, admin_key).assign(worker, role.lower())['role']}.")


@app.command()
def drain(
    worker: WorkerId,
    undo: Annotated[bool, typer.Option("--undo", help="Let it take requests again.")] = False,
    url: Url = _LOCAL,
    admin_key: AdminKey = None,
) -> None:
    """Move a worker's requests to others, with their KV, and send it no more. It can then be stopped at no cost."""
    client = _admin(url, admin_key)
    client.drain(worker, not undo)
    _console.print(f"{worker} is {'ready' if undo else client.await_drained(worker)}.")


@app.command()
def weights(
    folder: Annotated[
        str | None, typer.Argument(help="A checkpoint of the same shape, at this path on every node.")
    ] = None,
    original: Annotated[bool, typer.Option("--original", help="Go back to the weights of the start.")] = False,
    weight_version: Annotated[str | None, typer.Option(help="Their name in replies. Default: their hash.")] = None,
    mode: Mode = "wait",
    timeout: Timeout = 600,
    url: Url = _LOCAL,
    admin_key: AdminKey = None,
) -> None:
    """Pause new requests, let answers end, load other weights in place, drop the caches, and go on."""
    if bool(folder) == original or not 0 < timeout <= 86400:
        raise BatonError("Give either a folder or --original, and a --timeout of up to a day.")
    path = os.path.abspath(folder) if folder else None
    answer = _admin(url, admin_key).update_weights(path, timeout, weight_version=weight_version, mode=mode)
    if not answer["system_fingerprint"]:
        return _console.print("Every worker has checked the weights, and will load them as it wakes.")
    _console.print(f"Every worker has the weights. The system fingerprint is {answer['system_fingerprint']}.")


@app.command()
def sleep(
    level: Annotated[int, typer.Option(min=1, max=2, help="1 keeps the weights on the host, and 2 drops them.")] = 1,
    mode: Mode = "wait",
    timeout: Timeout = 600,
    url: Url = _LOCAL,
    admin_key: AdminKey = None,
) -> None:
    """Have the workers give their GPU memory back, and refuse requests until `baton wake-up`."""
    _admin(url, admin_key).order("/sleep", timeout, level=level, mode=mode)
    _console.print("The cluster is asleep.")


@app.command()
def wake_up(timeout: Timeout = 600, url: Url = _LOCAL, admin_key: AdminKey = None) -> None:
    """End a sleep."""
    _admin(url, admin_key).order("/wake_up", timeout)
    _console.print("The cluster is awake.")


@app.command()
def verify(
    request: Annotated[Path, typer.Argument(help="The JSON body of a chat or a completion.")],
    reply: Annotated[Path, typer.Argument(help="Its reply, whole or streamed.")],
    url: Url = _LOCAL,
    api_key: ApiKey = None,
) -> None:
    """Check a saved reply against the model, and name the first token that it would not have given."""
    saved = read_reply(reply)
    verification = Verification(Client(url, api_key), read_request(request), saved)
    difference = verification.find_difference()
    if not difference:
        return _console.print(f"The reply is what the model gives, in all {verification.tokens:,} tokens.")
    _console.print(difference)
    if saved.system_fingerprint not in (None, verification.system_fingerprint):
        _console.print("Its system_fingerprint is not this cluster's, so the weights or the numerics differ.")
    raise typer.Exit(_DIFFERS)


@lora.command("load")
def load_adapter(
    name: Annotated[str, typer.Argument(help="What requests will give as their model.")],
    source: Annotated[str, typer.Argument(help="A PEFT folder, at this path on every node, or a hub name.")],
    replace: Annotated[bool, typer.Option("--replace", help="Take the name from another adapter.")] = False,
    url: Url = _LOCAL,
    admin_key: AdminKey = None,
) -> None:
    """Serve an adapter. No request is held up."""
    _admin(url, admin_key).load_adapter(name, os.path.abspath(source) if os.path.isdir(source) else source, replace)
    _console.print(f"Requests can name the model {name}.")


@lora.command("unload")
def unload_adapter(name: str, url: Url = _LOCAL, admin_key: AdminKey = None) -> None:
    """Take no more requests for an adapter. Those under way finish with it."""
    _admin(url, admin_key).unload_adapter(name)
    _console.print(f"{name} is unloaded.")


@config.command("get")
def get_config(
    key: Annotated[str | None, typer.Argument(help="One setting, or a deployment. Default: all.")] = None,
    url: Url = _LOCAL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Show the live settings."""
    answer = _report(url, api_key, Client.config)
    name = _key(key or "")
    if not (chosen := {k: v for k, v in answer["settings"].items() if name in ("", k, k.partition(".")[0])}):
        raise BatonError(f"There is no live setting {name!r}.")
    _console.print(json.dumps(chosen, indent=2) if as_json else _lines(chosen))
    if answer["refusal"]:
        Console(stderr=True, markup=False).print(answer["refusal"])


@config.command("set")
def set_config(
    changes: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", help="Such as decode.max_replicas=4.")],
    url: Url = _LOCAL,
    admin_key: AdminKey = None,
) -> None:
    """Change live settings: all of them, or none if one is bad. No worker restarts."""
    given = read_changes(changes)
    settings = _admin(url, admin_key).config(given)["settings"]
    _console.print(_lines({key: settings[key] for key in given}))


def read_changes(arguments: list[str]) -> dict[str, Any]:
    """A space will do for the `=`. A schedule has spaces of its own, and goes on until the next key."""
    words = re.split(r"\s*=\s*|\s+", " ".join(arguments).strip())
    known = Scaling().flat()
    changes: dict[str, Any] = {}
    while words:
        if len(words) == 1:
            raise BatonError("Give each change as KEY=VALUE.")
        key = _key(words.pop(0))
        value = words.pop(0)
        while key.endswith("schedule") and words and _key(words[0]) not in known:
            value += f" {words.pop(0)}"
        changes[key] = value
    return changes


def _key(word: str) -> str:
    return next(iter(flatten({word: None})))


def _admin(url: str, key: str | None) -> Client:
    if not (key := key or find_key(url)):
        raise BatonError(f"No admin key is stored for {url}. Give --admin-key or $BATON_ADMIN_KEY.")
    return Client(url, key)


def _report(url: str, key: str | None, call: Any) -> Any:
    try:
        return call(Client(url, key or find_key(url)))
    except Refusal as refusal:
        if refusal.status == 401:
            raise BatonError(f"The cluster at {url} needs its API key, as --api-key or $BATON_API_KEY.") from None
        raise


def _lines(settings: dict[str, Any]) -> str:
    return "\n".join(f"{key}={_spelled(value)}" for key, value in settings.items())


def _spelled(value: object) -> str:
    """As `baton config set` takes it."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return shlex.quote(value) if isinstance(value, str) else f"{value:.12g}"


def _picture(cluster: dict[str, Any]) -> Group:
    table = Table("worker", "role", "state", "load, ms", "running", "waiting", "blocks", "generated", box=None)
    table.columns[0].no_wrap = True
    for w in cluster["workers"]:
        counts = round(w["load_score"]), w["running"], w["waiting"], f"{w['blocks_held']}/{w['blocks_total']}"
        table.add_row(*(Text(str(cell)) for cell in (w["id"], w["role"], w["state"], *counts, w["generated_tokens"])))
    sizes = "{prefill} prefill, {decode} decode and {ingress} ingress".format_map
    exact, streams = "exact" if cluster["exact"] else "not exact", sum(i["streams"] for i in cluster["ingresses"])
    heading = f"{cluster['model']}: {exact}, registry in {cluster['registry']}, {streams} streams"
    if cluster["weight_version"] != ORIGINAL_WEIGHTS:
        heading += f", weights {cluster['weight_version']}"
    decisions = (
        Text(f"{time.strftime('%H:%M:%S', time.localtime(d['time']))} {d['reason']}: {sizes(d['wanted'])}")
        for d in cluster["decisions"][-3:]
    )
    problems = (Text(f"Problem: {problem['replica']}: {problem['cause']}") for problem in cluster["problems"])
    outcomes = sum((Counter(ingress["audits"]) for ingress in cluster["ingresses"]), Counter[str]())
    audits = Text("Audits: {agreed} agreed, {faulty} found a fault, {undecided} undecided".format_map(outcomes))
    return Group(Text(heading), Text(f"Wanted: {sizes(cluster['wanted'])}"), table, audits, *problems, *decisions)
