"""Brings a chat's messages into a shape that the model's template takes, and in which it drops nothing.

The result depends only on what was said, and not on the ids that clients made. A message's shape does not depend on
later turns, so a chat that grows keeps its prefix.
"""

import collections
import json
from typing import Any

import pydantic_core

from batonserve.errors import RequestError
from batonserve.router.text.conversation import MAX_MESSAGES
from batonserve.router.text.request_body import Json
from batonserve.router.text.template.rules import TemplateRules
from batonserve.router.text.tool_syntax.base import Call, Seal, ToolFormat
from batonserve.router.text.tool_syntax.json_calls import arguments_text

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_ACKNOWLEDGEMENT = {"role": "assistant", "content": "OK."}
_NO_PARAMETERS = {"type": "object", "properties": {}}


class History:
    def __init__(self, rules: TemplateRules, form: ToolFormat, seal: Seal, image_mark: str | None) -> None:
        """The markup that this adds goes through `seal`, as a template's own would."""
        self._rules = rules
        self._form = form
        self._seal = seal
        self._image_mark = image_mark

    def adapt(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        rules = self._rules
        messages = self._order_results(self._number_calls(messages))
        if rules.one_call_a_turn:
            messages = _one_call_a_turn(messages)
        messages = list(map(self._adapt_message, messages))
        if not rules.takes_later_system:
            messages = _system_only_first(messages)
        if not rules.takes_user_after_result:
            messages = _acknowledge_results(messages)
        needs_guide = bool(tools) and not rules.shows_tools
        if needs_guide:
            messages = self._with_guide(messages, tools)
            tools = []
        if not rules.takes_system or (needs_guide and not rules.shows_system):
            messages = _system_as_user(messages)
        if not rules.takes_repeated_roles:
            messages = _alternating(messages)
        return messages, list(map(_whole_tool, tools)) if rules.needs_whole_tools else tools

    def _number_calls(self, messages: list[Json]) -> list[Json]:
        """Each call gets an id for its place in the chat, and each result its call's id and name."""
        numbered = []
        count = 0
        waiting = _WaitingCalls()
        for message in messages:
            if message["role"] == "tool":
                call = waiting.answer(message.get("tool_call_id"))
                if call:
                    message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
                else:  # a client has cut its call from the history
                    message = message | {"tool_call_id": self._form.call_id(count, message.get("name", "unknown"))}
                    count += 1
            elif "tool_calls" in message:
                waiting.begin_turn()
                calls = []
                for given in message["tool_calls"]:
                    calls.append(given | {"id": self._form.call_id(count, given["function"]["name"])})
                    waiting.add(given["id"], calls[-1])
                    count += 1
                message = message | {"tool_calls": calls}
            numbered.append(message)
        return numbered

    def _order_results(self, messages: list[Json]) -> list[Json]:
        """Most templates print no ids, so only the order tells which call a result is for."""
        ordered = []
        for message, results in _turns(messages):
            places = {call["id"]: place for place, call in enumerate(message.get("tool_calls", ()))}
            # Images are matched with their marks by order too.
            if not (self._image_mark and any(self._image_mark in result["content"] for result in results)):
                results.sort(key=lambda result: places.get(result["tool_call_id"], len(places)))
            ordered += [message, *results]
        return ordered

    def _adapt_message(self, message: Json) -> Json:
        rules = self._rules
        if message["role"] == "tool" and not (rules.knows_tools and rules.shows_results):
            content = f"{self._seal('<tool_response>')}\n{message['content']}\n{self._seal('</tool_response>')}"
            return {"role": "user", "content": content}
        if "tool_calls" in message:
            return self._with_calls_in_content(message) if rules.calls == "ignored" else self._with_calls(message)
        if message["role"] == "assistant" and not (message["content"] or rules.takes_empty_answer):
            return message | {"content": " "}
        return message

    def _with_calls_in_content(self, message: Json) -> Json:
        calls = []
        for call in message["tool_calls"]:
            arguments = call["function"]["arguments"]
            if isinstance(self._form.example_arguments, dict):
                arguments = _as_object(arguments)
            calls.append(Call(call["id"], call["function"]["name"], arguments))
        content = "\n".join(filter(None, [message["content"], self._form.write(calls, self._seal)]))
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}

    def _with_calls(self, message: Json) -> Json:
        calls = []
        for call in message["tool_calls"]:
            arguments = call["function"]["arguments"]
            if self._rules.calls == "strings":
                arguments = arguments_text(arguments)
            elif not (isinstance(arguments, str) and self._rules.takes_cut_arguments):
                arguments = _as_object(arguments)
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
        message = message | {"tool_calls": calls}
        if message["content"] and message.get("reasoning_content") and not self._rules.takes_content_with_reasoning:
            thought = f"{message['reasoning_content']}\n\n{message['content']}"
            return message | {name: thought for name in _REASONING_FIELDS if name in message} | {"content": ""}
        return message

    def _with_guide(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = Call(self._form.call_id(0, "NAME"), "NAME", self._form.example_arguments)
        written = self._form.write([example], self._seal)
        guide = f"You can call these functions:\n{listed}\n\nTo call one, write:\n{written}"
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": guide}, *messages]
        return [{"role": "system", "content": f"{messages[0]['content']}\n\n{guide}"}, *messages[1:]]


class _WaitingCalls:
    """Calls without a result, by the ids that the client gave them. These may repeat, or be missing."""

    def __init__(self) -> None:
        self._earlier: dict[str | None, Json] = {}
        self._by_id: dict[str | None, collections.deque[Json]] = collections.defaultdict(collections.deque)
        self._unanswered: collections.OrderedDict[str, Json] = collections.OrderedDict()

    def begin_turn(self) -> None:
        self._by_id.clear()
        self._unanswered.clear()

    def add(self, given_id: str | None, call: Json) -> None:
        self._by_id[given_id].append(call)
        self._earlier[given_id] = call
        self._unanswered[call["id"]] = call

    def answer(self, given_id: str | None) -> Json | None:
        """The call that a result with this id is for."""
        if self._by_id[given_id]:
            call = self._by_id[given_id].popleft()
            self._unanswered.pop(call["id"], None)
            return call
        if given_id is not None and given_id in self._earlier:
            return self._earlier[given_id]
        return self._unanswered.popitem(last=False)[1] if self._unanswered else None


def _turns(messages: list[Json]) -> list[tuple[Json, list[Json]]]:
    """Each message with the tools' results that follow it."""
    turns: list[tuple[Json, list[Json]]] = []
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return turns


def _one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Each call is followed by its result. The message's text stays with the first."""
    split = []
    for message, results in _turns(messages):
        calls = {call["id"]: call for call in message.get("tool_calls", ())}
        if len(calls) < 2:
            split += [message, *results]
            continue
        answered = {result["tool_call_id"] for result in results}
        rounds: list[tuple[Json | None, Json | None]] = [(calls[key], None) for key in calls if key not in answered]
        rounds += [(calls.pop(result["tool_call_id"], None), result) for result in results]
        for call, result in rounds:
            if call:
                split.append(message | {"tool_calls": [call]})
                message = {"role": message["role"], "content": ""}
            if result:
                split.append(result)
    if len(split) > MAX_MESSAGES:
        complaint = f"With one call a turn, as the model's template has it, the chat has over {MAX_MESSAGES} messages."
        raise RequestError(complaint, "messages")
    return split


def _acknowledge_results(messages: list[Json]) -> list[Json]:
    """For a template in which only the assistant may speak after a tool."""
    acknowledged: list[Json] = []
    speaker = None
    for message in messages:
        if message["role"] == "user" and speaker == "tool":
            acknowledged.append(_ACKNOWLEDGEMENT)
        if message["role"] != "system":
            speaker = message["role"]
        acknowledged.append(message)
    return acknowledged


def _system_only_first(messages: list[Json]) -> list[Json]:
    """Those at the start become one. Moving a later one there would change the whole prompt, so it stays in place."""
    count = next((place for place, message in enumerate(messages) if message["role"] != "system"), len(messages))
    runs = [messages[:count]] if count else []
    for message in messages[count:]:
        if message["role"] != "system":
            runs.append([message])
            continue
        reminder = {"content": f"<system-reminder>\n{message['content']}\n</system-reminder>"}
        # After a tool, a user's message would be a new question, for which templates drop the reasoning so far.
        if runs[-1][0]["role"] in ("tool", "user"):
            runs[-1].append(runs[-1][0] | reminder)
        else:
            runs.append([reminder | {"role": "user"}])
    return list(map(_joined, runs))


def _system_as_user(messages: list[Json]) -> list[Json]:
    if messages[0]["role"] != "system":
        return messages
    count = 2 if messages[1:] and messages[1]["role"] == "user" else 1
    return [_joined(messages[:count]) | {"role": "user"}, *messages[count:]]


def _alternating(messages: list[Json]) -> list[Json]:
    runs: list[list[Json]] = []
    for message in messages:
        last = runs[-1][-1] if runs else None
        if last and last["role"] == message["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return list(map(_joined, runs))


def _joined(messages: list[Json]) -> Json:
    if len(messages) == 1:
        return messages[0]
    return messages[-1] | {"content": "\n\n".join(filter(None, (message["content"] for message in messages)))}


def _as_object(arguments: Any) -> Json:
    """Of a call that was cut short, as much as was written."""
    if isinstance(arguments, str):
        try:
            begun = pydantic_core.from_json(arguments, allow_inf_nan=False, allow_partial="trailing-strings")
        except ValueError:
            begun = None
        if isinstance(begun, dict):
            return begun
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def _whole_tool(tool: Json) -> Json:
    function = tool["function"]
    return tool | {"function": {"name": function["name"], "description": "", "parameters": _NO_PARAMETERS} | function}
