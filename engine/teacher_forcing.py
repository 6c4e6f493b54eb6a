"""Has an engine read a text, for calibration and for measuring quality."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from batonserve.engine.config import EngineConfig
from batonserve.engine.core import Engine
from batonserve.engine.sequence import State
from batonserve.errors import BatonError
from batonserve.messages import Record
from batonserve.models.loading.tokenizer_files import tokenizer_json
from batonserve.sampling_params import SamplingParams

WINDOW, LEAST_TOKENS = 512, 128
_MOST_CHARACTERS = 32
"""That a token is taken to have, so that little of a large file is read."""


def read_windows(path: Path, engine_config: EngineConfig, count: int) -> list[list[int]]:
    """A text's first `count` tokens, in pieces that are each read from an empty context."""
    import tokenizers

    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(count * _MOST_CHARACTERS)
    except (OSError, UnicodeError) as error:
        raise BatonError(f"Cannot read {path} as UTF-8 text: {error}") from None
    tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json(engine_config.source))
    tokenizer.no_truncation()
    tokens = tokenizer.encode(text, add_special_tokens=False).ids[:count]
    if len(tokens) < LEAST_TOKENS:
        raise BatonError(f"{path} has {len(tokens)} tokens, and at least {LEAST_TOKENS} are needed.")
    start = tokenizer.encode("").ids  # the token with which this model's texts begin, if any
    size = max(min(WINDOW, engine_config.dimensions.max_length - 1) - len(start), 1)
    return [start + tokens[first : first + size] for first in range(0, len(tokens) - 1, size)]


def read_logits(engine: Engine, tokens: list[int]) -> Iterator[np.ndarray]:
    """Of all but the last token, a step's rows at a time. The engine must be idle, and not pipelined."""
    record = Record(tokens, len(tokens), SamplingParams(seed=0, max_tokens=1, prompt_logprobs=0))
    sequence = engine.prepare("", record)
    engine.scheduler.add(sequence)
    while sequence.state is not State.DONE:
        before = sequence.scores.launched
        drawn = len(engine.step())  # the last step's first row
        if scored := sequence.scores.launched - before:
            yield engine.kernels.backend.download(engine.runner.model.logits[drawn : drawn + scored])
