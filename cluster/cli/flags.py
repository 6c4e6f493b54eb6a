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
from typer.core import TyperCommand

from batonserve.config_file import read_config
from batonserve.given_settings import as_flag, overlay
from batonserve.settings import LISTS, Settings
from batonserve.vllm_flags import SHORT_FLAGS

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
_CONFIG = typer.Option(None, "--config", metavar="FILE", help="A YAML file of settings. Flags override it.")


def with_settings(names: Iterable[str]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command `--config` and a flag for each named setting. What the user set arrives as `given`."""
    fields = {name: Settings.model_fields[name] for name in names}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(config: Path | None, **arguments: Any) -> None:
            flags = {name: value for name in fields if (value := arguments.pop(name)) is not None}
            command(given=overlay(read_config(config) if config else {}, flags), **arguments)

        own = [
            p.replace(kind=p.KEYWORD_ONLY) for p in inspect.signature(command).parameters.values() if p.name != "given"
        ]
        added = [_parameter("config", Path, _CONFIG), *(_flag(name, field) for name, field in fields.items())]
        vars(run)["__signature__"] = inspect.Signature(own + added)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
        return run

    return decorate


class ServeCommand(TyperCommand):
    """Leaves its words in `context.args`, for `read_arguments`, and lists every setting in its help."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        wants_help = any(word.partition("=")[0] in ("--help", "-h") for word in args)
        super().parse_args(ctx, ["--help"] if wants_help else [])
        ctx.args = args
        return args

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[MODEL]", "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = [("--config FILE", _CONFIG.help)]
        for name, field in Settings.model_fields.items():
            words = ", ".join(_spellings(name, field)).replace("/", " / ")
            rows.append((f"{words} {_placeholder(name, field)}".strip(), _help(field)))
        with formatter.section("Options"):
            formatter.write_dl(rows)


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """Values stay text, so that a flag and a line of YAML are checked by the same code."""
    spellings = _spellings(name, field)
    if field.annotation is bool:
        return _parameter(name, bool, typer.Option(None, *spellings, help=_help(field), show_default=False))
    placeholder = _placeholder(name, field).removesuffix("...")
    return _parameter(name, str, typer.Option(None, *spellings, metavar=placeholder, help=_help(field)))


def _spellings(name: str, field: FieldInfo) -> list[str]:
    flag = f"{as_flag(name)}/{as_flag(f'no_{name}')}" if field.annotation is bool else as_flag(name)
    return [*(short for short, long in SHORT_FLAGS.items() if long == name), flag]


def _placeholder(name: str, field: FieldInfo) -> str:
    kind = field.annotation
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        kind = typing.get_args(kind)[0]
    if kind is bool:
        return ""
    if typing.get_origin(kind) is typing.Literal:
        return "|".join(typing.get_args(kind))
    if kind in (int, float):
        return "N"
    return "TEXT..." if name in LISTS else "TEXT"


def _help(field: FieldInfo) -> str:
    has_default = field.default is not None and not field.is_required()
    return f"{field.description} Default: {field.default}." if has_default else str(field.description)


def _parameter(name: str, kind: type, option: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind | None)
