"""Fields of other servers that would change the answer there. Baton lacks them, and refuses rather than ignores them.

Each comes with the values at which it changes nothing, since many clients send every field that they know.
"""

from batonserve.errors import RequestError
from batonserve.router.text.request_body import Json

Neutral = dict[str, tuple[object, ...]]
_OFF = (0,)  # which equals False
_EMPTY: tuple[object, ...] = ("", [], {})

_OPENAI: Neutral = {
    "suffix": _EMPTY,
    "functions": _EMPTY,
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "verbosity": ("medium",),
}
_VLLM: Neutral = {
    "use_beam_search": _OFF,
    "logits_processors": _EMPTY,
    "vllm_xargs": _EMPTY,
    "chat_template": (),
    "prompt_embeds": (),
    "truncation_side": ("left",),
    "logprob_token_ids": _EMPTY,
    "routed_experts_prompt_start": _OFF,
    "repetition_detection": _EMPTY,
    "watermarking": _OFF,
    "guided_whitespace_pattern": _EMPTY,
}
_FASTDEPLOY: Neutral = {
    "temp_scaled_logprobs": _OFF,
    "top_p_normalized_logprobs": _OFF,
    "logits_processors_args": _EMPTY,
    "response_max_tokens": (),
    "completion_token_ids": _EMPTY,
    "guided_json_object": _OFF,
}
_APHRODITE: Neutral = {
    "dry_multiplier": _OFF,
    "xtc_probability": _OFF,
    "dynamic_temperature": _OFF,
    "dynatemp_min": _OFF,
    "dynatemp_max": _OFF,
    "nsigma": _OFF,
    "skew": _OFF,
    "eta_cutoff": _OFF,
    "epsilon_cutoff": _OFF,
    "no_repeat_ngram_size": _OFF,
    "custom_token_bans": _EMPTY,
    "token_ban_ranges": _EMPTY,
    "banned_strings": _EMPTY,
    "sampler_priority": _EMPTY,
    "enable_deepconf": _OFF,
}
_KOBOLD: Neutral = {
    "dynatemp_range": _OFF,
    "eps_cutoff": _OFF,
    "top_n_sigma": (0, -1),
    "negative_prompt": _EMPTY,
    "soft_prompt": _EMPTY,
    "grammar_retain_state": _OFF,
    "frmttriminc": _OFF,
    "frmtrmblln": _OFF,
    "frmtrmspch": _OFF,
    "frmtadsnsp": _OFF,
}
_EVERYWHERE = _OPENAI | _VLLM | _FASTDEPLOY | _APHRODITE | _KOBOLD

ON_OPENAI_ROUTES = _EVERYWHERE | {"sampler_order": _EMPTY}
# Kobold's replies have no place for what the first four give, and max_context_length does the truncating.
ON_KOBOLD_ROUTES = _EVERYWHERE | {
    "logprobs": _OFF,
    "prompt_logprobs": (),
    "return_routed_experts": _OFF,
    "detokenize": (True,),
    "structured_outputs": _EMPTY,
    "best_of": (1,),
    "truncate_prompt_tokens": (),
}
IN_STRUCTURED_OUTPUTS: Neutral = {"whitespace_pattern": _EMPTY, "disable_additional_properties": _OFF}


def refuse_unsupported(fields: Json, unsupported: Neutral) -> None:
    for name, value in fields.items():
        if name in unsupported and value is not None and value not in unsupported[name]:
            message = f"{name} is not supported, and would change the answer. Leave it out."
            raise RequestError(message, name, code="unsupported_parameter")
