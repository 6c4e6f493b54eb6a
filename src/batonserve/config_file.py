"""Reads the YAML file of `--config`. Values stay text, for `Settings` to check as it does a flag's."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from batonserve.errors import BatonError
from batonserve.given_settings import spelled
from batonserve.settings import JSON_OBJECTS, LISTS, Settings

CONFIG_VERSION = 1
_GROUPS = ("early_stop_config", "speculative_config", "scaling")
"""Their keys are Baton's own, and are spelled as freely as a setting's name."""
_MAX_NODES = 10_000
"""In one value, with its aliases written out."""


def read_config(path: Path) -> dict[str, Any]:
    """Read a YAML file of settings. Keys may be spelled as flags are, in any case; an empty value is the default."""
    try:
        document = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise BatonError(f"Cannot read the config file {path}: {_syntax_error(path, error)}") from None
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise BatonError(f"Cannot read the config file {path}: {error}") from None
    if document is not None and not isinstance(document, yaml.MappingNode):
        raise BatonError(f"{path} must hold lines of the form 'setting: value'.")
    values: dict[str, Any] = {}
    for key, value in document.value if document else ():
        where = f"{path}, line {key.start_mark.line + 1}"
        name = _name(key, where)
        if name in values:
            raise BatonError(f"{where}: {name} is set twice.")
        values[name] = _value(name, value, where)
    if (version := values.pop("version", None)) not in (None, str(CONFIG_VERSION)):
        raise BatonError(f"{path} has version {version}, and this release reads version {CONFIG_VERSION}.")
    return {name: value for name, value in values.items() if value is not None or "." in name}


def _value(name: str, node: yaml.Node, where: str) -> Any:
    if isinstance(node, yaml.ScalarNode) and "." not in name:
        return _plain(node, where)
    if name == "lora_modules" and isinstance(node, yaml.MappingNode):  # these keys are the user's own
        return [f"{_plain(key, where)}={_plain(item, where) or ''}" for key, item in node.value]
    if name in _GROUPS and isinstance(node, yaml.MappingNode):
        return _group(node, where)
    if name in LISTS and isinstance(node, yaml.SequenceNode):
        return [_list_item(name, item, where) for item in node.value]
    if name in Settings.model_fields and name not in JSON_OBJECTS:
        return _plain(node, where)
    try:
        return _typed(node, where, iter(range(_MAX_NODES)))
    except (StopIteration, RecursionError):
        raise BatonError(f"{where}: {name} is too large, or contains itself.") from None


def _list_item(name: str, node: yaml.Node, where: str) -> Any:
    if name == "lora_modules" and isinstance(node, yaml.MappingNode):
        return _group(node, where, 1)
    return _plain(node, where)


def _typed(node: yaml.Node, where: str, budget: Iterator[int]) -> Any:
    """As JSON would have it, for values that go to a model's config or template, where no field gives them a type."""
    next(budget)
    if isinstance(node, yaml.SequenceNode):
        return [_typed(item, where, budget) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        mapping = {_plain(key, where): _typed(item, where, budget) for key, item in node.value}
        if len(mapping) < len(node.value) or "<<" in mapping:
            raise BatonError(f"{where}: write each key out, once.")
        return mapping
    text = _plain(node, where)
    if text is None or (isinstance(node, yaml.ScalarNode) and node.style):
        return text
    if node.tag.endswith((":bool", ":int", ":float")):
        try:
            return yaml.safe_load(text)
        except (yaml.YAMLError, ValueError):
            return text
    try:
        return json.loads(text)  # PyYAML takes 1e6 for text
    except ValueError:
        return text


def _syntax_error(path: Path, error: yaml.MarkedYAMLError) -> str:
    """PyYAML blames the line after a no-break space, which text that is copied from a web page often has."""
    for number, line in enumerate(path.read_text("utf-8", "replace").splitlines(), 1):
        if ":\N{NO-BREAK SPACE}" in line:
            return f"line {number} has a no-break space after its colon. Type a plain space."
    return str(error)


def _group(node: yaml.MappingNode, where: str, depth: int = 2) -> dict[str, Any]:
    nested = {_name(key, where): item for key, item in node.value}
    return {
        name: _group(item, where, 1) if depth > 1 and isinstance(item, yaml.MappingNode) else _plain(item, where)
        for name, item in nested.items()
    }


def _plain(node: yaml.Node, where: str) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise BatonError(f"{where}: a setting takes one plain value.")
    return None if node.tag.endswith(":null") else str(node.value)


def _name(node: yaml.Node, where: str) -> str:
    return spelled(_plain(node, where) or "")
