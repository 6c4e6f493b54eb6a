"""KoboldAI's `sampler_order`. Baton's filters have a fixed order, with the temperature before or after them."""

from batonserve.errors import RequestError
from batonserve.kernels.draws import COLDEST
from batonserve.sampling_params import SamplingParams

# What each of Kobold's numbers stands for.
_STEPS = (
    ("top_k",),
    ("top_a",),
    ("top_p", "min_p"),
    ("tfs",),
    ("typical_p",),
    ("temperature", "smoothing_factor"),
    ("repetition_penalty",),
)
_ORDER = ("repetition_penalty", "top_k", "top_p", "top_a", "min_p", "tfs", "typical_p", "smoothing_factor")
_BLIND_TO_TEMPERATURE = ("repetition_penalty", "top_k")
_OFF = SamplingParams()


def temperature_is_last(order: list[int], params: SamplingParams) -> bool:
    """Refuses an order that Baton cannot follow. Only the steps that are turned on count."""
    if sorted(order) not in (list(range(6)), list(range(7))):
        raise RequestError("sampler_order must have each number from 0 to 6 once.", "sampler_order")
    if params.mirostat_mode or params.temperature < COLDEST:  # KoboldCpp's Mirostat heeds no order either
        return False
    numbers = order if 6 in order else [6, *order]
    steps = [name for number in numbers for name in _STEPS[number] if _is_on(name, params)]
    others = [name for name in steps if name != "temperature"]
    sensitive = [name for name in steps if name not in _BLIND_TO_TEMPERATURE]
    if others != sorted(others, key=_ORDER.index) or "temperature" in sensitive[1:-1]:
        message = (
            f"sampler_order asks for {', '.join(steps)}. Baton's order is {', '.join(_ORDER)}, "
            "with the temperature first or last."
        )
        raise RequestError(message, "sampler_order", code="unsupported_parameter")
    return "temperature" in sensitive[1:]


def _is_on(name: str, params: SamplingParams) -> bool:
    return params.top_k > 0 if name == "top_k" else getattr(params, name) != getattr(_OFF, name)
