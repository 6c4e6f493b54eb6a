"""Requests that between them use everything which changes logits, as the ingress would record them."""

import functools

from tiny import MARKERS, plan_for, prompt

from batonserve import SamplingParams
from batonserve.router.conversation import Conversation
from batonserve.router.intake import Intake

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "scores": {
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 99},
            "minItems": 3,
            "maxItems": 5,
        },
    },
    "required": ["name", "scores"],
    "additionalProperties": False,
}
_UNITS = {
    "type": "object",
    "properties": {"unit": {"enum": ["c", "f"]}},
    "required": ["unit"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": _UNITS}},
    {"type": "function", "function": {"name": "grade", "description": "Grades a pupil.", "parameters": SCHEMA}},
]
_OPTIONS = [
    {"presence_penalty": 0.7, "frequency_penalty": 0.4, "temperature": 0},
    {"repetition_penalty": 1.4, "top_p": 0.8, "top_k": 50, "prompt_logprobs": 2},
    {"logit_bias": {7: 6, 9: 6, MARKERS["<|end|>"]: 5}, "bad_words": ["\x07\t"], "min_tokens": 25},
    {"guided_json": SCHEMA, "repetition_penalty": 1.1},
    {"guided_regex": r"[a-f]{20,30}-\d+", "temperature": 0, "prompt_logprobs": 0},
    {"prompt_logprobs": 3},
    {},
]


@functools.cache
def intake_for(folder):
    return Intake(plan_for(folder, reasoning_parser="qwen3"))


def steered_records(folder):
    intake, common = intake_for(folder), {"max_tokens": 60, "logprobs": 2}
    jobs = [
        intake.prompts([prompt(70 + seed)], SamplingParams(seed=seed, **common | options))[0]
        for seed, options in enumerate(_OPTIONS)
    ]
    chat = {"messages": [{"role": "user", "content": "x" * 70}], "enable_thinking": True}
    for more, options in [({}, {"guided_json": SCHEMA}), ({"tools": TOOLS[:1], "tool_choice": "required"}, {})]:
        params = SamplingParams(seed=1, reasoning_max_tokens=9, **common | options)
        jobs.append(intake.chat(Conversation.check(chat | more), params))
    return [job.record for job in jobs]
