"""Reads the YAML file of `--config`. Values stay text, for `Settings` to check as it does a flag's."""

from pathlib import Path
from typing import Any

import yaml

from batonserve.errors import BatonError
from batonserve.settings import spelled

CONFIG_VERSION = 1
_STRUCTURED = (
    "early_stop_config",
    "speculative_config",
    "allowed_origins",
    "allowed_media_domains",
    "scaling",
    "lora_modules",
)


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
        if name == "lora_modules" and isinstance(value, yaml.MappingNode):  # these keys are the user's own
            values[name] = [f"{_plain(key, where)}={_plain(item, where) or ''}" for key, item in value.value]
        elif name in _STRUCTURED and isinstance(value, yaml.MappingNode):
            values[name] = _group(value, where)
        elif name in _STRUCTURED and isinstance(value, yaml.SequenceNode):
            values[name] = [_plain(item, where) for item in value.value]
        else:
            values[name] = _plain(value, where)
    if (version := values.pop("version", None)) not in (None, str(CONFIG_VERSION)):
        raise BatonError(f"{path} has version {version}, and this release reads version {CONFIG_VERSION}.")
    return {name: value for name, value in values.items() if value is not None}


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
