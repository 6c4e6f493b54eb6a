"""The example really trains, and Baton's logprobs follow the trainer's model."""

import runpy
from pathlib import Path

import pytest
from tiny import SMOL

from batonserve import SamplingParams

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[1] / "examples/grpo.py"


def test_the_logprobs_follow_each_update(capsys):
    example = runpy.run_path(str(EXAMPLE))
    trainer, rollouts = example["train"](SMOL, steps=2, max_tokens=6)
    lines = [line for line in capsys.readouterr().out.splitlines() if "differ from the trainer's" in line]
    assert len(lines) == 2 and max(float(line.split()[-1]) for line in lines) < 1e-3

    def difference():
        params = SamplingParams(temperature=example["TEMPERATURE"], seed=0, max_tokens=6, logprobs=0)
        (result,) = rollouts.llm.generate("The sky is", params, use_tqdm=False)
        tokens = result.outputs[0].token_ids
        logprobs = [position[token].logprob for token, position in zip(tokens, result.outputs[0].logprobs, strict=True)]
        return example["largest_difference"](trainer.model, result.prompt_token_ids, tokens, logprobs)

    rollouts.llm.update_weights(trainer.model.named_parameters())
    rollouts.llm.wake_up()
    assert difference() < 1e-3
    rollouts.llm.update_weights(rollouts.llm._engine_config.source.fetch_weights())
    assert difference() > 1e-2  # so the weights of the start would not have passed
