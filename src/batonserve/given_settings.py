"""Sorts what a user gave, under Baton's names or vLLM's, into settings, flags without effect, and problems."""

import difflib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from pydantic.fields import FieldInfo

from batonserve.setting_values import read_dotted_value, read_json_object, read_list
from batonserve.vllm_counterparts import COUNTERPART_SWITCHES, COUNTERPARTS, Values, read_switch
from batonserve.vllm_flags import FLAGS, Flag

_CLOSE = 0.85
"""The least similarity of a suggestion. A slip of one letter in seven has it."""
_OPPOSITES = {"enable": "disable", "disable": "enable"}
_AS_IT_IS = "Baton does that anyway"


def spelled(key: str) -> str:
    """A setting's name as its field has it. What follows a dot is a key of the setting's value, and stays as it is."""
    name, dot, path = key.strip().lstrip("-").partition(".")
    return name.lower().replace("-", "_") + dot + path


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def overlay(earlier: Values, later: Values) -> Values:
    """Like `earlier | later`, but with the later keys last, since `Names.sort` goes by their order."""
    return {key: value for key, value in earlier.items() if key not in later} | later


@dataclass(frozen=True)
class Sorted:
    values: Values
    without_effect: dict[str, list[str]]
    """For each reason, the flags."""
    problems: list[str]


class Names:
    """Those of the settings' `fields`, and of vLLM's flags."""

    def __init__(self, fields: Mapping[str, FieldInfo]) -> None:
        self._fields = fields
        self._switches = {name for name, field in fields.items() if field.annotation is bool}
        self._switches |= COUNTERPART_SWITCHES | {name for name, flag in FLAGS.items() if flag.is_switch}
        self.known = {*fields, *COUNTERPARTS, *FLAGS}

    def switch(self, name: str) -> tuple[str, bool] | None:
        """The switch that a name stands for, and whether it negates it, as `no_enable_x` and `disable_x` do."""
        plain = name.removeprefix("no_")
        verb, _, subject = plain.partition("_")
        opposite = f"{_OPPOSITES.get(verb)}_{subject}"
        if plain in self._switches:
            return plain, plain != name
        if opposite in self._switches:
            return opposite, plain == name
        return None

    def sort(self, given: Values) -> Sorted:
        """A later key overrides an earlier one, and None stands for the default."""
        problems: list[str] = []
        named = self._gather(given, problems)
        values = {name: value for name, value in named.items() if name in self._fields}
        without_effect = defaultdict(list)
        for name, value in named.items():
            try:
                if name in FLAGS:
                    without_effect[_why_harmless(FLAGS[name], value)].append(_as_written(name, value))
                elif name in COUNTERPARTS:
                    if not _add(values, COUNTERPARTS[name](value)):
                        without_effect[_AS_IT_IS].append(as_flag(name))
                elif name not in self._fields:
                    problems.append(f"There is no setting {name!r:.200}.{self._suggestion(name)}")
            except ValueError as error:
                problems.append(f"{as_flag(name)} cannot be honoured. {error}.")
        return Sorted(values, dict(without_effect), problems)

    def _gather(self, given: Values, problems: list[str]) -> Values:
        """Under one name each, with dotted keys in their places."""
        named: Values = {}
        for key, value in given.items():
            name, *path = spelled(key).split(".")
            switch = self.switch(name)
            try:
                if path:
                    named[name] = _with_key(named.get(name), path, read_dotted_value(value))
                elif value is None:
                    named.pop(name, None)
                elif switch:
                    named[switch[0]] = read_switch(value) != switch[1]
                else:
                    named[name] = value
            except ValueError as error:
                problems.append(f"Setting {spelled(key):.200}: {error}.")
        return named

    def _suggestion(self, name: str) -> str:
        usable = [*self._fields, *COUNTERPARTS, *(name for name, flag in FLAGS.items() if flag.harmless is None)]
        close = difflib.get_close_matches(name, usable, 1, _CLOSE)
        close += [other for other in usable if sorted(other) == sorted(name) or _lacks_a_middle_word(name, other)]
        return f" Did you mean {close[0]!r}?" if close else ""


def _lacks_a_middle_word(name: str, whole: str) -> bool:
    words = whole.split("_")
    return any(name.split("_") == words[:index] + words[index + 1 :] for index in range(1, len(words) - 1))


def _as_written(name: str, value: object) -> str:
    """A switch that is off has the name of its opposite."""
    verb, _, subject = name.partition("_")
    if value is not False:
        return as_flag(name)
    return as_flag(f"{_OPPOSITES[verb]}_{subject}" if verb in _OPPOSITES else f"no_{name}")


def _why_harmless(flag: Flag, value: object) -> str:
    """Raises if it is not."""
    if flag.harmless is None:
        return flag.reason
    items = read_list(value) if flag.is_list else [value]
    texts = [str(item).strip().lower().removesuffix(".0") for item in (items if isinstance(items, list) else [items])]
    if not all(text in (*flag.harmless, "", "{}", "[]") for text in texts):
        raise ValueError(flag.reason)
    return _AS_IT_IS


def _with_key(whole: object, path: list[str], value: object) -> Values:
    if len(path) > 16:
        raise ValueError("It has too many dots")
    mapping = {} if whole is None else read_json_object(whole)
    key, *rest = path
    return mapping | {key: _with_key(mapping.get(key), rest, value) if rest else value}


def _add(values: Values, more: Values, within: str = "") -> bool:
    """Tells whether there was anything to add. Raises where it would replace what another flag said."""
    for name, value in more.items():
        if name not in values:
            values[name] = value
        elif isinstance(value, dict) and not within:
            values[name] = read_json_object(values[name])
            _add(values[name], value, f"{name}.")
        elif str(values[name]).lower() != str(value).lower():
            raise ValueError(f"It sets {within}{name}, which is already set to another value")
    return bool(more)
