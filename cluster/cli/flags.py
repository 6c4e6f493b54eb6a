"""Turns the fields of `Settings` into command-line flags."""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from batonserve.config_file import read_config
from batonserve.settings import Settings

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
_CONFIG = typer.Option(None, "--config", metavar="FILE", help="A YAML file of settings. Flags override it.")


def with_settings(names: Iterable[str]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command `--config` and a flag for each named setting. What the user set arrives as `given`."""
    fields = {name: Settings.model_fields[name] for name in names}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(config: Path | None, **arguments: Any) -> None:
            flags = {name: value for name in fields if (value := arguments.pop(name)) is not None}
            command(given=(read_config(config) if config else {}) | flags, **arguments)

        own = [
            p.replace(kind=p.KEYWORD_ONLY) for p in inspect.signature(command).parameters.values() if p.name != "given"
        ]
        added = [_parameter("config", Path, _CONFIG), *(_flag(name, field) for name, field in fields.items())]
        vars(run)["__signature__"] = inspect.Signature(own + added)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
        return run

    return decorate


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """Values stay text, so that a flag and a line of YAML are checked by the same code."""
    flag, kind = name.replace("_", "-"), field.annotation
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        kind = typing.get_args(kind)[0]
    shown = field.description if field.default is None else f"{field.description} Default: {field.default}."
    if kind is bool:
        return _parameter(name, bool, typer.Option(None, f"--{flag}/--no-{flag}", help=shown, show_default=False))
    choices = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
    placeholder = "|".join(choices) or ("N" if kind in (int, float) else "TEXT")
    return _parameter(name, str, typer.Option(None, f"--{flag}", metavar=placeholder, help=shown))


def _parameter(name: str, kind: type, option: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind | None)
