"""How often a drafter is right, on prompts that `train_eagle3` never sees.

python -m batonserve.bench.engine.acceptance HuggingFaceTB/SmolLM2-135M-Instruct HEAD_FOLDER
"""

import argparse
from typing import NamedTuple

from batonserve.engine.builder import build_engine
from batonserve.engine.config import make_engine_config
from batonserve.engine.core import Engine
from batonserve.engine.speculation.pacing import Fixed
from batonserve.errors import BatonError
from batonserve.messages import Record
from batonserve.router.text.conversation import Conversation
from batonserve.router.text.preprocessor import Preprocessor
from batonserve.sampling_params import SamplingParams
from batonserve.settings import make_settings

PROMPTS = [
    "Explain how a lighthouse works, and why ships still need them.",
    "My sourdough never rises. What am I doing wrong?",
    "Draft a polite note to a neighbour whose dog barks all night.",
    "In Python, write a function that merges two sorted lists.",
    "A train covers 180 km in two and a half hours. Work out its average speed.",
    "Summarise the causes of the French Revolution for a twelve-year-old.",
    "Tell a short story about a robot who keeps bees.",
    "Should a small shop accept card payments? Give both sides.",
    "Plan three days in Lisbon on a tight budget.",
    "What is the difference between a virus and a bacterium?",
    "Rewrite this more formally: hey, the meeting's off, talk tomorrow.",
    "Name five ways to use less water in a garden.",
    "Where does the energy in a battery come from?",
    "Help me prepare for a first job interview at a library.",
    "Write a SQL query that finds each customer's latest order.",
    "Do octopuses sleep? Tell me what is known.",
]


class Acceptance(NamedTuple):
    tokens: int
    drafted: int
    accepted: int

    @property
    def tokens_a_step(self) -> float:
        """Of one sequence."""
        return self.tokens / (self.tokens - self.accepted)


def measure(engine: Engine, records: list[Record], depth: int) -> Acceptance:
    """With drafts of so many tokens, after checking that they change no answer."""
    assert engine.speculator, "the engine has a drafter"
    scheduler = engine.scheduler
    answers = []
    for most in 0, depth:
        engine.speculator.pacing = Fixed(most)
        scheduler.drafted_tokens = scheduler.accepted_tokens = 0
        outputs = engine.run([engine.prepare(str(index), record) for index, record in enumerate(records)])
        answers.append(sorted((output.attempt, output.position, output.token) for output in outputs))
    if answers[0] != answers[1]:
        raise BatonError("Speculation changed an answer.")
    return Acceptance(len(answers[0]), scheduler.drafted_tokens, scheduler.accepted_tokens)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Measure how often an EAGLE-3 head is right.")
    parser.add_argument("model")
    parser.add_argument("head")
    parser.add_argument("--max-tokens", type=int, default=128)
    given = parser.parse_args(arguments)

    speculative = {"method": "eagle3", "model": given.head, "num_speculative_tokens": 3}
    engine_config = make_engine_config(make_settings(model=given.model, speculative_config=speculative))
    engine = build_engine(engine_config)
    preprocessor = Preprocessor(engine_config)
    chats = [Conversation.check({"messages": [{"role": "user", "content": prompt}]}) for prompt in PROMPTS]
    for temperature in 0, 0.8:
        records: list[Record] = []
        for seed, chat in enumerate(chats):
            params = SamplingParams(temperature=temperature, seed=seed, max_tokens=given.max_tokens)
            records += preprocessor.chat(chat, params).choices()
        for depth in 1, 3:
            found = measure(engine, records, depth)
            print(
                f"Temperature {temperature}, drafts of {depth}: {found.accepted} of {found.drafted} accepted "
                f"({found.accepted / found.drafted:.0%}), and {found.tokens_a_step:.2f} tokens a step."
            )


if __name__ == "__main__":
    main()
