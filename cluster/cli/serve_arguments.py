"""Reads the words after `baton serve` as `vllm serve` reads its own.

Typer cannot: a flag may take several words, have dots in its name or be cut short, and it stops at the first mistake.
"""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batonserve.config_file import read_config
from batonserve.given_settings import overlay, spelled
from batonserve.settings import LISTS, NAMES
from batonserve.vllm_flags import FLAGS, SHORT_FLAGS

_KNOWN = {*NAMES.known, "config"}
_LISTS = {*LISTS, *(name for name, flag in FLAGS.items() if flag.is_list)}


@dataclass(frozen=True)
class Arguments:
    given: dict[str, Any]
    """The config file's settings, and then the flags."""
    problems: list[str]
    operands: list[str]
    """The words that follow the model, for a command that takes some."""


@dataclass(frozen=True)
class _Positional:
    word: str
    after: str
    """The last flag before it."""


def read_arguments(words: Sequence[str], command: str = "serve", operands: int = 0) -> Arguments:
    flags, positional, problems = _split(words, command)
    taken = [positional.pop().word for _ in range(min(operands, len(positional)))]
    config = flags.pop("config", None)
    in_file = read_config(Path(config).expanduser()) if config else {}
    if "model" not in flags and positional:
        flags["model"] = positional.pop(0).word
    if "model" not in flags | in_file:
        flags |= _take_model_from_a_list(flags)
    # The words are not shown, since one may be part of a key.
    places = dict.fromkeys(each.after for each in positional if each.word != flags.get("model"))
    problems += [f"There are too many words after {place}. Quote a value that has spaces." for place in places]
    flags |= {name: flags[name][0] for name in _LISTS if name in flags and len(flags[name]) == 1}
    return Arguments(overlay(in_file, flags), problems, taken[::-1])


def _split(words: Sequence[str], command: str) -> tuple[dict[str, Any], list[_Positional], list[str]]:
    """Gives the flags' values, the words that belong to no flag, and the problems."""
    flags: dict[str, Any] = {}
    positional = []
    problems = []
    rest = deque(words)
    after = command
    while rest:
        word = rest.popleft()
        if word == "--":
            positional += [_Positional(each, word) for each in rest]
            break
        if not word.strip():  # a pasted line leaves a blank word where a space follows its backslash
            continue
        if not _is_flag(word):
            positional.append(_Positional(word, after))
            continue
        key, value = _read_flag(word.lstrip(), rest)
        after = word.partition("=")[0].strip()
        if value is None:
            problems.append(f"{after} needs a value.")
            continue
        if key.endswith("+"):  # adds to a list in a JSON value
            key = key.removesuffix("+")
            earlier = flags[key] if isinstance(flags.get(key), list) else []
            value = [*earlier, *value.split(",")]
        if key == "api_key":  # each time adds keys
            value = [*flags.get(key, ()), *value]
        flags = overlay(flags, {key: value})
    return flags, positional, problems


def _is_flag(word: str) -> bool:
    return bool(re.match(r"\s*-(-|[A-Za-z])", word))


def _read_flag(word: str, rest: deque[str]) -> tuple[str, Any]:
    """Gives its key and its value, which it takes from `rest` unless it has an equals sign. None if there is none."""
    word = re.sub(r"^-O(?=\d)", "-O=", word)
    written, equals, attached = word.partition("=")
    start, dot, path = written.partition(".")
    name = _full_name(start)
    key = name + dot + path
    if name not in _KNOWN and not NAMES.switch(name):
        _take_words(rest)
        return key, ""
    if equals:
        return key, [attached] if key in _LISTS else attached
    if NAMES.switch(key):
        return key, rest.popleft() if rest and rest[0].lower() in ("true", "false") else True
    # A value may start with a dash, as -1 and some keys do.
    if not rest or rest[0].startswith("--") or rest[0] in SHORT_FLAGS:
        return key, None
    first = rest.popleft()
    return key, [first, *_take_words(rest)] if key in _LISTS else first


def _full_name(written: str) -> str:
    """A long flag may be cut short, as long as it starts only one name."""
    if written in SHORT_FLAGS:
        return SHORT_FLAGS[written]
    name = spelled(written)
    if name in _KNOWN or NAMES.switch(name) or not written.startswith("--"):
        return name
    longer = [known for known in _KNOWN if known.startswith(name)]
    return longer[0] if len(longer) == 1 else name


def _take_words(rest: deque[str]) -> list[str]:
    words = []
    while rest and not _is_flag(rest[0]):
        words.append(rest.popleft())
    return [word for word in words if word.strip()]


def _take_model_from_a_list(flags: dict[str, Any]) -> dict[str, str]:
    """For `--served-model-name NAME MODEL`, as long as only one flag can have taken the model for a value."""
    several = [flags[name] for name in _LISTS if len(flags.get(name, ())) > 1]
    return {"model": several[0].pop()} if len(several) == 1 else {}
