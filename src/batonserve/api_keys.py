"""API keys, each with its name, weight and limits, and the file that lists them. No message here shows a key."""

import re
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, ValidationError

from batonserve.errors import BatonError
from batonserve.given_settings import spelled
from batonserve.setting_values import read_count
from batonserve.settings import Settings

VERSION = 1
MAX_KEYS = 4096
MAX_FILE_BYTES = 2**20
_LEAST_KEY_LENGTH = 16
_KEY = re.compile(rf"[!-~]{{{_LEAST_KEY_LENGTH},}}")
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+")


def _read_limit(text: str) -> object:
    return text.replace(",", "") if _THOUSANDS.fullmatch(text) else read_count(text)


_Limit = Annotated[int, Field(ge=1, le=10**12), BeforeValidator(_read_limit)]


class ApiKey(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str = Field(pattern=r"^\w[\w .@-]{0,63}$")
    key: SecretStr
    weight: float = Field(default=1, ge=1e-3, le=1e3)
    """Its share of a busy worker, against the other keys' weights."""
    max_concurrency: _Limit | None = None
    requests_per_minute: _Limit | None = None
    tokens_per_minute: _Limit | None = None


def keys_of_flags(settings: Settings) -> list[ApiKey]:
    return [ApiKey(name=f"key-{number}", key=key) for number, key in enumerate(settings.api_key or (), 1)]


def read_keys_file(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BatonError(f"Cannot read the API keys: {error}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise BatonError(f"{path} is larger than {MAX_FILE_BYTES} bytes.")
    return data


def parse_keys(data: bytes, settings: Settings) -> list[ApiKey]:
    """Those of the file, which differ from every key of the settings."""
    path = settings.api_keys_file
    try:
        return _keys_of(yaml.compose(data, yaml.SafeLoader), settings)
    except yaml.MarkedYAMLError as error:  # its own message quotes the line
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BatonError(f"{path}, line {line}: this is not YAML. Use plain spaces, and quote odd keys.") from None
    except (yaml.YAMLError, RecursionError):
        raise BatonError(f"{path} is not YAML in UTF-8, or is nested too deeply.") from None
    except _Mistake as mistake:
        raise BatonError(f"{path}, {mistake}.") from None


class _Mistake(Exception):
    def __init__(self, node: yaml.Node | None, cause: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1 if node else 1}: {cause}")


def _keys_of(document: yaml.Node | None, settings: Settings) -> list[ApiKey]:
    top = _fields(document, ["version", "keys"])
    if "version" in top and top["version"].value != str(VERSION):
        raise _Mistake(top["version"], f"this release reads only version {VERSION}")
    entries = top.get("keys")
    if not isinstance(entries, yaml.SequenceNode) or len(entries.value) > MAX_KEYS:
        raise _Mistake(entries, f"'keys' must be a list of up to {MAX_KEYS} entries, or [] for none")
    names = {key.name for key in keys_of_flags(settings)}
    secrets = {*(settings.api_key or ()), settings.admin_key, settings.cluster_secret}
    keys = []
    for entry in entries.value:
        key = _key_of(entry)
        if key.name in names:
            raise _Mistake(entry, "another key has this name")
        if key.key in secrets:
            raise _Mistake(entry, "this key is also another, or the admin key or the cluster's secret")
        names.add(key.name)
        secrets.add(key.key)
        keys.append(key)
    return keys


def _key_of(entry: yaml.Node) -> ApiKey:
    values = {}
    for name, node in _fields(entry, list(ApiKey.model_fields)).items():
        if not isinstance(node, yaml.ScalarNode):
            raise _Mistake(node, f"{name} takes one plain value")
        if not node.tag.endswith(":null"):
            values[name] = node.value.strip()
    try:
        key = ApiKey.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        is_odd_name = problem["type"] == "string_pattern_mismatch"
        cause = "use up to 64 letters, digits, spaces and _.@-" if is_odd_name else problem["msg"]
        raise _Mistake(entry, f"{problem['loc'][0]}: {cause}") from None
    if not _KEY.fullmatch(key.key.get_secret_value()):
        raise _Mistake(entry, f"a key has at least {_LEAST_KEY_LENGTH} ASCII characters, and no space")
    return key


def _fields(node: yaml.Node | None, known: list[str]) -> dict[str, yaml.Node]:
    expected = f"expected lines of the form 'field: value', for {', '.join(known)}"
    if not isinstance(node, yaml.MappingNode):
        raise _Mistake(node, expected)
    fields: dict[str, yaml.Node] = {}
    for written, value in node.value:
        name = spelled(written.value) if isinstance(written, yaml.ScalarNode) else ""
        if name not in known:
            raise _Mistake(written, expected)
        if name in fields:
            raise _Mistake(written, f"{name} is set twice. Begin each entry with a dash")
        fields[name] = value
    return fields
