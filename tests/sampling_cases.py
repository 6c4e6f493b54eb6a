"""Requests that between them use everything which changes logits, as the ingress would record them."""

import functools

import msgspec
import numpy as np
from tiny import MARKERS, config_for, prompt

from batonserve import SamplingParams
from batonserve.router.text.conversation import Conversation
from batonserve.router.text.preprocessor import Preprocessor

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
    {"guided_json": SCHEMA, "repetition_penalty": 1.1, "tfs": 0.98, "typical_p": 0.95, "smoothing_factor": 0.4},
    {"guided_regex": r"[a-f]{20,30}-\d+", "temperature": 0, "prompt_logprobs": 0},
    {"prompt_logprobs": 3},
    {"repetition_penalty": 1.5, "repetition_penalty_range": 11, "repetition_penalty_slope": 0.5},
    {"temperature": 1.6, "temperature_last": True, "top_p": 0.7},
    {},
]
_FILTERED = [
    {"mirostat_mode": 2, "mirostat_tau": 3, "mirostat_eta": 0.5},
    {"frequency_penalty": 0.5},
    {"typical_p": 0.6, "top_a": 0.2, "top_k": 100},
    {"mirostat_mode": 2, "mirostat_tau": 2, "mirostat_eta": 1, "smoothing_factor": 0.3, "guided_regex": "[a-z]{99}"},
    {},
    {"tfs": 0.9, "smoothing_factor": 0.2, "smoothing_curve": 2, "repetition_penalty": 1.3},
]


@functools.cache
def preprocessor_for(folder):
    return Preprocessor(config_for(folder, reasoning_parser="qwen3"))


def processed_records(folder):
    preprocessor, common = preprocessor_for(folder), {"max_tokens": 60, "logprobs": 2}
    jobs = [
        preprocessor.prompts([prompt(70 + seed)], SamplingParams(seed=seed, **common | options))[0]
        for seed, options in enumerate(_OPTIONS)
    ]
    chat = {"messages": [{"role": "user", "content": "x" * 70}], "enable_thinking": True}
    for more, options in [({}, {"guided_json": SCHEMA}), ({"tools": TOOLS[:1], "tool_choice": "required"}, {})]:
        params = SamplingParams(seed=1, reasoning_max_tokens=9, **common | options)
        jobs.append(preprocessor.chat(Conversation.check(chat | more), params))
    return [job.record for job in jobs]


def filtered_records(folder):
    """Among them is Mirostat, which cannot be resumed from its tokens alone. The first has a second choice."""
    common = {"max_tokens": 30, "logprobs": 2, "ignore_eos": True, "temperature": 1.1}
    jobs = [
        preprocessor_for(folder).prompts([prompt(50 + seed)], SamplingParams(seed=seed, **common | options))[0]
        for seed, options in enumerate(_FILTERED)
    ]
    first = jobs[0].record
    return [*(job.record for job in jobs), msgspec.structs.replace(first, tokens=list(first.tokens), choice=1)]


def filtered(logits, params, mu):
    """The probabilities that the samplers leave of these logits, in float64 and as their definitions go."""

    def softmax():
        weights = np.exp(x - x.max())
        return weights / weights.sum()

    def keep(count, badness):
        x[badness > np.sort(badness)[max(count, 1) - 1]] = -np.inf

    x = logits / params.temperature
    keep(params.top_k or len(x), -x)
    if params.top_p < 1:
        keep(1 + (np.sort(softmax())[::-1].cumsum() < params.top_p).sum(), -x)
    keep((softmax() >= params.top_a * softmax().max() ** 2).sum(), -x)
    keep((softmax() >= params.min_p * softmax().max()).sum(), -x)
    if params.tfs < 1:
        curvature = np.abs(np.diff(np.diff(np.sort(softmax())[::-1])))
        keep(1 + (curvature.cumsum() / curvature.sum() <= params.tfs).sum(), -x)
    if params.typical_p < 1:
        surprise = -np.log(np.maximum(softmax(), 1e-300))
        deviation = np.abs(surprise - (softmax() * surprise).sum())
        keep((softmax()[deviation.argsort()].cumsum() < params.typical_p).sum(), deviation)
    if factor := params.smoothing_factor:
        below, curve = x.max() - x[x > -np.inf], params.smoothing_curve
        x[x > -np.inf] = -factor * ((3 - curve) * below**2 + (curve - 1) * below**3) / 2
    if params.mirostat_mode:
        keep((softmax() >= 2.0**-mu).sum(), -x)
    return softmax()
