"""The ways to write a setting's value. A reader takes text or a Python value, and raises `ValueError` for a bad one."""

import json
import os
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

MAX_JSON_BYTES = 2**15
MAX_TEMPLATE_BYTES = 2**20
_COUNT = re.compile(r"(\d{1,12}(?:\.\d{1,12})?)([kmg])|(\d{1,12})([KMG])")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")
"""transformers adds it to Jinja, to mark an assistant's text for training."""


def read_count(value: object) -> object:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    found = _COUNT.fullmatch(value.strip()) if isinstance(value, str) else None
    if not found:
        return value
    decimal, small, whole, capital = found.groups()
    if small:
        return int(Decimal(decimal) * 1000 ** ("kmg".index(small) + 1))
    return int(whole) * 1024 ** ("KMG".index(capital) + 1)


def read_length(value: object) -> int | str:
    """A count of tokens, or "auto", which vLLM also writes as -1."""
    text = str(read_count(value)).strip().lower().removesuffix(".0")
    if text in ("auto", "-1"):
        return "auto"
    if not re.fullmatch(r"\+?\d[\d_]{0,18}", text) or int(text) < 2:
        raise ValueError("It takes 2 or more tokens, written as 4096, 32k (32,000) or 32K (32,768), or auto")
    return int(text)


def read_json_text(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"It takes JSON, with strings in double quotes ({error})") from None


def read_json_object(value: object) -> dict[str, Any]:
    """A copy, of plain values only, since it is sent to other processes."""
    value = read_json_text(value)
    if not isinstance(value, Mapping):
        raise ValueError(f"It takes a JSON object or a dict, not {type(value).__name__}")
    try:
        text = json.dumps(dict(value), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"It takes only what JSON can hold ({error})") from None
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(f"It takes at most {MAX_JSON_BYTES} bytes of JSON")
    return dict(json.loads(text))


def read_dotted_value(value: object) -> object:
    """Of a flag such as `--hf-overrides.rope_theta=1e6`: JSON where it reads as that, and else a count or text."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("{", "[")):
        return read_json_text(value)
    try:
        return json.loads(value)
    except ValueError:
        return _PYTHON_WORDS.get(value, read_count(value))


def read_list(value: object) -> object:
    """Of items that have no spaces or commas in them."""
    if isinstance(value, str) and re.match(r'\s*\[\s*["\]]', value):
        return read_json_text(value)
    words = [value] if isinstance(value, str) else value
    if not isinstance(words, list | tuple):
        return value
    return [item for word in words for item in str(word).replace(",", " ").split()]


def read_adapters(value: object) -> object:
    """NAME=FOLDER pairs, vLLM's objects with a name and a path, or a mapping from names to folders."""
    if isinstance(value, str):
        is_json = value.lstrip().startswith(("{", "["))
        value = read_json_text(value) if is_json else re.split(r"[,\s]+(?=[^,\s=]+=)", value.strip())
    if isinstance(value, Mapping) and {"name", "path"} <= value.keys():
        value = [value]
    if not isinstance(value, list | tuple):
        return value
    named = dict(map(_adapter, value))
    if len(named) < len(value) or not all(named.values()):
        raise ValueError("It takes NAME=FOLDER pairs, each with a name of its own")
    return named


def _adapter(item: object) -> tuple[str, str]:
    if isinstance(item, str) and item.lstrip().startswith("{"):
        item = read_json_text(item)
    if not isinstance(item, Mapping):
        name, _, folder = str(item).partition("=")
        return name.strip(), folder.strip().removesuffix(",")
    if item.keys() - {"base_model_name"} != {"name", "path"}:
        raise ValueError('An adapter as JSON has a "name", a "path" and at most a "base_model_name"')
    return str(item["name"]), str(item["path"] or "")


def read_chat_template(value: object) -> object:
    """Gives the text, so that no other node needs the file, and no later edit of it changes an answer."""
    if isinstance(value, os.PathLike):
        text = _template_file(os.fspath(value))
    elif not isinstance(value, str):
        return value
    elif _is_jinja(value) and not os.path.isfile(value):
        text = value
    else:
        text = _template_file(value)
    _check_template(text)
    return text


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _template_file(name: str) -> str:
    """A JSON file, such as chat_template.json or tokenizer_config.json, has it under a key."""
    try:
        with Path(name).expanduser().open("rb") as file:
            content = file.read(MAX_TEMPLATE_BYTES + 1)
        if len(content) > MAX_TEMPLATE_BYTES:
            raise ValueError(f"it has more than {MAX_TEMPLATE_BYTES} bytes")
        text: Any = content.decode("utf-8-sig")
        if name.lower().endswith(".json"):
            document = json.loads(text)
            text = document.get("chat_template") if isinstance(document, dict) else None
    except (OSError, ValueError, RuntimeError) as error:
        raise ValueError(f"It takes a template's text or a UTF-8 file, and cannot read {name:.200}: {error}") from None
    if not (isinstance(text, str) and _is_jinja(text)):
        raise ValueError(f"{name} does not hold one Jinja template")
    return text


def _check_template(text: str) -> None:
    import jinja2

    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        environment.parse(_GENERATION_TAG.sub("", text))
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"The template's line {error.lineno} is not valid Jinja: {error.message}") from None
    except RecursionError:
        raise ValueError("The template is nested too deeply") from None
