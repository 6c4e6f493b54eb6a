"""Makes a request's record from its prompt, or refuses it. Nothing is validated after this."""

import itertools
import numbers
import random
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from batonserve.engine.config import EngineConfig
from batonserve.engine.sampling.grammars import end_token
from batonserve.errors import RequestError
from batonserve.messages import Image, Record
from batonserve.router.call import current_call
from batonserve.router.text.allowed_tokens import allowed_mask, check_bans, check_forced
from batonserve.router.text.conversation import Conversation
from batonserve.router.text.grammar.sandbox import GrammarSandbox
from batonserve.router.text.grammar.writer import GrammarWriter
from batonserve.router.text.images import MAX_SENT_BYTES, Images, cut_before
from batonserve.router.text.output_formats import OutputFormats
from batonserve.router.text.prompt_encoder import PromptEncoder
from batonserve.router.text.reasoning import initial_thinking
from batonserve.router.text.sampling_defaults import sampling_defaults
from batonserve.router.text.tokenizer import Tokenizer
from batonserve.router.text.tool_parser import Markup
from batonserve.sampling_params import GUIDES, SamplingParams

_IDS_AT_ONCE = 2**13
_SEED_BITS = 53
"""So many survive a JavaScript client's reading of the reply."""


@dataclass(frozen=True)
class Job:
    """One prompt of a request."""

    record: Record
    markup: Markup | None = None

    def choices(self) -> list[Record]:
        """A record for each answer. Only the first scores the prompt."""
        record, replace = self.record, msgspec.structs.replace
        later = replace(record.params, prompt_logprobs=None)
        return [
            replace(record, tokens=list(record.tokens), choice=choice, params=later if choice else record.params)
            for choice in range(record.params.best_of or record.params.n)
        ]


class Preprocessor:
    def __init__(self, engine_config: EngineConfig, seed: int | None = None) -> None:
        """With a `seed`, those that it draws for prompts without one are the same from run to run."""
        self._seeds = None if seed is None else random.Random(seed)
        self.engine_config, config, settings = engine_config, engine_config.source.config, engine_config.settings
        self.tokenizer = tokenizer = Tokenizer.of(engine_config)
        self.images = Images(None if settings.skip_tokenizer_init else config.vision, tokenizer, settings)
        self.max_length = engine_config.dimensions.max_length
        self.early_stop = settings.early_stop
        self.defaults = sampling_defaults(engine_config)
        """The model's own sampling options."""
        self.routed_experts_type = engine_config.routes.token_type if engine_config.routes else np.dtype([])
        """One token's, which has no bytes on a server that does not keep them."""
        self._vocabulary = config.vocabulary
        ends = {*config.eos_tokens, tokenizer.eos_token}
        self._eos_tokens = {token for token in ends if token is not None and 0 <= token < config.vocabulary}
        self._grammar_end = end_token(engine_config.source)
        self.formats = OutputFormats.choose(tokenizer, settings)
        self.encoder = PromptEncoder(tokenizer, self.images, self.formats, self.max_length)
        self.sandbox = GrammarSandbox(engine_config.source)
        self._writer = GrammarWriter(tokenizer.markers, self.formats, self.sandbox.check)

    @property
    def reasons(self) -> bool:
        """Whether the model's reasoning is set apart from its answers."""
        return self.formats.reasoning is not None

    def prompts(self, prompts: Sequence[Any], params: SamplingParams, add_special_tokens: bool = True) -> list[Job]:
        """Each is text or token ids."""
        if params.reasoning_max_tokens is not None:
            raise RequestError("reasoning_max_tokens is for chats only.", "reasoning_max_tokens")
        blank = self._blank(params, None)
        listed = (self.encoder.text(p, "prompt", add_special_tokens) if isinstance(p, str) else p for p in prompts)
        return [Job(self._fill(blank, tokens, self._seed(params), "prompt")) for tokens in listed]

    def chat(self, chat: Conversation, params: SamplingParams) -> Job:
        self.tokenizer.require("messages")
        if params.reasoning_max_tokens is not None and not self.reasons:
            message = "reasoning_max_tokens needs a model whose chat template shows reasoning, or a --reasoning-parser."
            raise RequestError(message, "reasoning_max_tokens")
        blank = self._blank(params, chat)
        tokens, images = self.encoder.chat(chat)
        if (answers := params.best_of or params.n) * sum(len(image.file) for image in images) > MAX_SENT_BYTES:
            raise RequestError(f"The images, once for each of {answers} answers, exceed {MAX_SENT_BYTES} bytes.", "n")
        field = "prompt_token_ids" if chat.prompt_token_ids else "messages"
        record = self._fill(blank, tokens, self._seed(params), field, images)
        if params.prompt_logprobs is not None and any(image.bidirectional for image in record.images):
            message = "prompt_logprobs cannot be used with this model's images, whose tokens see those that follow."
            raise RequestError(message, "prompt_logprobs", code="unsupported_parameter")
        if self.formats.reasoning:
            record.thinking = initial_thinking(self.tokenizer, self.formats.reasoning, record.tokens, chat.begun_answer)
        if record.thinking and params.reasoning_max_tokens is not None:
            check_forced(record, record.thinking.end)
        return Job(record, None if record.trace else self.formats.markup(chat, record))  # a call could end it early

    def predict(self, records: list[Record], predictions: Sequence[Any]) -> None:
        """Give each answer's record its prediction, which is text or token ids."""
        field = "predictions"
        if len(predictions) != len(records):
            raise RequestError(f"{field} has {len(predictions)} entries, for {len(records)} answers.", field)
        for record, prediction in zip(records, predictions, strict=True):
            if not isinstance(prediction, str | list):
                raise RequestError(f"Each of the {field} must be a string or token ids.", field)
            tokens = self.encoder.text(prediction, field, False) if isinstance(prediction, str) else prediction
            record.prediction = tuple(self.check_ids(tokens[: record.params.max_tokens], field))

    def check_ids(self, tokens: Collection[Any], field: str) -> list[int]:
        """A piece at a time, since a built-in holds the GIL until it ends."""
        checked: list[int] = []
        remaining = iter(tokens)
        while piece := list(itertools.islice(remaining, _IDS_AT_ONCE)):
            plain = set(map(type, piece)) == {int} and min(piece) >= 0 and max(piece) < self._vocabulary
            checked += piece if plain else [self._check_id(token, field) for token in piece]
        return checked

    def _check_id(self, token: Any, field: str) -> int:
        if isinstance(token, bool) or not isinstance(token, numbers.Integral) or not 0 <= int(token) < self._vocabulary:
            raise RequestError(
                f"{field} has the token id {token!r:.40}; ids run from 0 to {self._vocabulary - 1}.", field
            )
        return int(token)

    def _blank(self, params: SamplingParams, chat: Conversation | None) -> Record:
        """All of a record that does not depend on the prompt."""
        if self.engine_config.source.config.pooling:
            message = "This model gives embeddings or scores, and generates nothing. Use /v1/embeddings or /v1/rerank."
            raise RequestError(message, "model", code="unsupported_task")
        params = self._checked(params)
        allowed = self.check_ids(params.allowed_token_ids or (), "allowed_token_ids")
        trace = self.check_ids(params.trace_decode_token_ids or (), "trace_decode_token_ids")
        for field in ("logit_bias", "stop_token_ids", "bad_words_token_ids"):
            self.check_ids(getattr(params, field) or (), field)
        for field in ("logprobs", "prompt_logprobs"):
            if (getattr(params, field) or 0) > self._vocabulary:
                raise RequestError(f"{field} exceeds the vocabulary of {self._vocabulary}.", field)
        if params.return_routed_experts and not self.routed_experts_type.itemsize:
            message = "return_routed_experts needs a server with --enable-return-routed-experts."
            raise RequestError(message, "return_routed_experts")
        stops = {*(() if params.ignore_eos else self._eos_tokens), *(params.stop_token_ids or ())}
        if chat and chat.callable_functions():
            handovers = map(self.tokenizer.markers.get, self.formats.known_tools().stops)
            stops.update(token for token in handovers if token is not None and not params.ignore_eos)
        grammar = self._writer.write(params, chat)
        if grammar is not None:
            stops.add(self._grammar_end)
        banned: set[tuple[int, ...]] = {(token,) for token in params.bad_words_token_ids or ()}
        for word in params.bad_words or ():
            banned |= {tuple(self.tokenizer.encode(space + word.lstrip(), False)) for space in ("", " ")}
        runs = tuple(sorted(run for run in banned if run and max(run) < self._vocabulary))
        translated = "bad_words", "allowed_token_ids", "trace_decode_token_ids", *GUIDES
        params = msgspec.structs.replace(params, **dict.fromkeys(translated))
        if trace:  # nothing ends it early. The stop tokens stay, since min_tokens and grammars go by them
            params = msgspec.structs.replace(
                params, max_tokens=len(trace), min_tokens=min(params.min_tokens, len(trace)), stop=None
            )
        record = Record(
            [],
            0,
            params,
            tuple(sorted(stops)),
            banned=runs,
            grammar=grammar,
            scored=bool(self.early_stop) or (params.best_of or params.n) > params.n,
            logprobs_mode=self.engine_config.settings.logprobs_mode,
            allowed=allowed_mask(allowed, self._vocabulary) if allowed else None,
            trace=tuple(trace),
        )
        check_bans(record)
        return record

    def _checked(self, params: SamplingParams) -> SamplingParams:
        """A copy with one spelling of its grammar. A field may have changed since it was checked."""
        params = SamplingParams(**msgspec.structs.asdict(params))
        for field in ("stop", "bad_words", "structured_outputs", *GUIDES):
            if getattr(params, field) not in (None, "", [], ()):
                self.tokenizer.require(field)
        changes = params.structured_outputs.guides() if params.structured_outputs else {}
        changes |= {"structured_outputs": None, "detokenize": params.detokenize and self.tokenizer.is_loaded}
        return SamplingParams(**msgspec.structs.asdict(params) | changes)

    def _seed(self, params: SamplingParams) -> int:
        if params.seed is not None:
            return params.seed
        if self._seeds:
            return self._seeds.getrandbits(_SEED_BITS)
        return int(current_call().new_hex("seed"), 16) % 2**_SEED_BITS

    def _fill(self, blank: Record, tokens: Any, seed: int, field: str, images: tuple[Image, ...] = ()) -> Record:
        params = blank.params
        if not hasattr(tokens, "__len__") or isinstance(tokens, Mapping | Set | bytes | bytearray):
            raise RequestError(f"{field} must be a string, token ids, or a list of either.", field)
        if kept := params.truncate_prompt_tokens:
            kept = max(self.max_length - (params.max_tokens or 1), 1) if kept < 0 else kept
            cut, images = cut_before(images, max(len(tokens) - kept, 0))
            tokens = tokens[cut:]
        if len(tokens) == 0:
            raise RequestError("The prompt is empty.", field)
        if len(tokens) >= self.max_length:
            raise self.encoder.too_long(f"{len(tokens)} tokens", field)
        if len(tokens) + len(blank.trace) > self.max_length:
            sizes = f"{len(tokens)} and {len(blank.trace)} tokens, and the context has {self.max_length}"
            message = f"The prompt and trace_decode_token_ids have {sizes}."
            raise RequestError(message, "trace_decode_token_ids", code="context_length_exceeded")
        most = min(params.max_tokens or self.max_length, self.max_length - len(tokens))
        params = msgspec.structs.replace(params, seed=seed, max_tokens=most, min_tokens=min(params.min_tokens, most))
        tokens = self.check_ids(tokens, field)
        return msgspec.structs.replace(blank, tokens=tokens, prompt_length=len(tokens), params=params, images=images)
