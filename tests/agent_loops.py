"""One agent for each chat API. Each streams through its real SDK, and sends back as history just what it was given."""

import json
from dataclasses import dataclass, field

import anthropic


@dataclass
class Turn:
    prompt: list
    tokens: list
    text: str
    calls: list
    """Each one's name and arguments."""
    cached: int = field(compare=False)


class Agent:
    def __init__(self, served, system, question, functions=(), **extras):
        self.served = served
        self.system = system
        self.functions = functions
        self.extras = extras | {"return_token_ids": True}
        self.history = [{"role": "user", "content": question}]
        self.pending = []
        """The ids of the last turn's calls."""

    def ask(self, question):
        self.history.append({"role": "user", "content": question})


class ChatAgent(Agent):
    def turn(self, most, must_call=False, on_event=lambda: None):
        options = {"messages": [{"role": "system", "content": self.system}, *self.history], "max_tokens": most}
        if self.functions:
            options["tools"] = [{"type": "function", "function": function} for function in self.functions]
            options["tool_choice"] = "required" if must_call else "auto"
        chunks = []
        for chunk in self.served.client.chat.completions.create(
            model="default", stream=True, stream_options={"include_usage": True}, extra_body=self.extras, **options
        ):
            chunks.append(chunk)
            on_event()
        choices = [chunk.choices[0] for chunk in chunks[:-1]]
        text = "".join(choice.delta.content or "" for choice in choices)
        calls = {}
        for piece in (piece for choice in choices for piece in choice.delta.tool_calls or ()):
            function = {"name": piece.function.name, "arguments": ""}
            call = calls.setdefault(piece.index, {"id": piece.id, "type": "function", "function": function})
            call["function"]["arguments"] += piece.function.arguments
        self.history.append({"role": "assistant", "content": text, "tool_calls": list(calls.values())})
        self.pending = [call["id"] for call in calls.values()]
        return Turn(
            choices[0].prompt_token_ids,
            [token for choice in choices for token in choice.token_ids],
            text,
            [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls.values()],
            chunks[-1].usage.prompt_tokens_details.cached_tokens,
        )

    def give(self, result):
        self.history += [{"role": "tool", "tool_call_id": call, "content": result} for call in self.pending]


class ResponsesAgent(Agent):
    def turn(self, most, must_call=False, on_event=lambda: None):
        options = {"instructions": self.system, "input": self.history, "max_output_tokens": most}
        if self.functions:
            options["tools"] = [{"type": "function", **function} for function in self.functions]
            options["tool_choice"] = "required" if must_call else "auto"
        events = []
        for event in self.served.client.responses.create(
            model="default", stream=True, extra_body=self.extras, **options
        ):
            events.append(event)
            on_event()
        response = events[-1].response
        calls = [item for item in response.output if item.type == "function_call"]
        self.history += response.output
        self.pending = [call.call_id for call in calls]
        return Turn(
            response.prompt_token_ids,
            response.token_ids,
            "".join(event.delta for event in events if event.type == "response.output_text.delta"),
            [(call.name, json.loads(call.arguments)) for call in calls],
            response.usage.input_tokens_details.cached_tokens,
        )

    def give(self, result):
        self.history += [{"type": "function_call_output", "call_id": call, "output": result} for call in self.pending]


class MessagesAgent(Agent):
    def turn(self, most, must_call=False, on_event=lambda: None):
        options = {"system": self.system, "messages": self.history, "max_tokens": most}
        if self.functions:
            options["tools"] = list(map(_for_anthropic, self.functions))
            options["tool_choice"] = {"type": "any" if must_call else "auto"}
        events = {}
        with (
            anthropic.Anthropic(base_url=self.served.url, api_key=self.served.client.api_key, max_retries=0) as client,
            client.messages.stream(model="default", extra_body=self.extras, **options) as stream,
        ):
            for event in stream:
                events[event.type] = event
                on_event()
            message = stream.get_final_message()
        calls = [block for block in message.content if block.type == "tool_use"]
        self.history.append({"role": "assistant", "content": message.content})
        self.pending = [call.id for call in calls]
        return Turn(
            message.prompt_token_ids,
            events["message_delta"].token_ids,
            "".join(block.text for block in message.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            message.usage.cache_read_input_tokens,
        )

    def give(self, result):
        blocks = [{"type": "tool_result", "tool_use_id": call, "content": result} for call in self.pending]
        self.history.append({"role": "user", "content": blocks})


def _for_anthropic(function):
    return {"input_schema" if name == "parameters" else name: value for name, value in function.items()}


AGENTS = ChatAgent, ResponsesAgent, MessagesAgent
