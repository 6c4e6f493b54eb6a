"""Requests with adapters and images, as the ingress would record them."""

import functools

import msgspec
import vision_models
from tiny import alone, config_for, engine_for, prompt, record

from batonserve import SamplingParams
from batonserve.bench.workloads.adapters import write_adapter
from batonserve.router.text.conversation import Conversation
from batonserve.router.text.preprocessor import Preprocessor

KINDS = ["adapters", *vision_models.kinds()]
PICTURES = [vision_models.picture(seed, *size) for seed, size in enumerate([(90, 70), (90, 70), (120, 200)])]


class Case:
    """Requests that differ only in their adapter or their picture are among them."""

    def __init__(self, checkpoints, kind):
        root, self.settings = checkpoints.root, {"enable_lora": True, "max_loras": 2, "block_size": 16}
        self.folder = checkpoints.get() if kind == "adapters" else vision_models.MODELS[kind](root)
        self.engine_config = config_for(self.folder)
        config = self.engine_config.source.config
        self.adapters = [write_adapter(root / f"{kind}-{n}", config, n, n, strength=0.5) for n in (3, 8, 16)]
        if kind == "adapters":
            self.records = [
                record(prompt(length), 16, seed) for seed, length in enumerate((1, 70, 47)) for _ in range(4)
            ]
            for each, adapter in zip(self.records, [None, *self.adapters] * 3, strict=True):
                each.adapter = adapter
        else:
            chats = [[0], [1], [2, 0], [], [0, 0], [0]]
            self.records = [self.chat([PICTURES[index] for index in chat], len(chat)) for chat in chats]
            self.records[-1].adapter = self.adapters[0]

    @functools.cached_property
    def preprocessor(self):
        return Preprocessor(self.engine_config)

    def chat(self, pictures, seed=0, **options):
        parts = [
            part for each in pictures for part in (vision_models.image_part(each), {"type": "text", "text": "And?"})
        ]
        chat = {"messages": [{"role": "user", "content": [{"type": "text", "text": "Look at all of these."}, *parts]}]}
        params = SamplingParams(seed=seed, logprobs=2, ignore_eos=True, **{"max_tokens": 16} | options)
        return self.preprocessor.chat(Conversation.check(chat), params).record

    def engine(self, **settings):
        return engine_for(self.folder, **self.settings | settings)

    @functools.cached_property
    def expected(self):
        return alone(self.engine(), self.records)

    def resumed(self, expected):
        pairs = zip(self.records, expected, strict=True)
        return [msgspec.structs.replace(r, tokens=r.tokens + [step[0] for step in answer[:5]]) for r, answer in pairs]


case_of = functools.cache(Case)
