"""Trains SmolLM2 with TRL's GRPO to answer briefly. Baton makes the rollouts, and takes each update from memory.

    pip install "trl==1.20.*"
    python examples/grpo.py --steps 3

Each step prints how far Baton's logprobs are from the trainer's, which shows that it has the trainer's weights.
"""

import argparse
import os
import tempfile
from typing import Any

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"  # about rollout_func

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from batonserve import LLM, SamplingParams

QUESTIONS = ["Why is the sky blue?", "What is a prime number?", "Where do penguins live?", "How is bread made?"]
TEMPERATURE = 0.9


class Rollouts:
    def __init__(self, model: str, max_tokens: int) -> None:
        self.llm = LLM(
            model,
            seed=0,
            dtype="float32",
            max_model_len=256,
            logprobs_mode="processed_logprobs",  # of the distribution that was sampled
            gpu_memory_utilization=0.3,
            enable_sleep_mode=True,
        )
        self.llm.sleep(level=2)  # the trainer has the card until the first rollout
        self._params = SamplingParams(temperature=TEMPERATURE, max_tokens=max_tokens, logprobs=0)

    def __call__(self, prompts: list[Any], trainer: GRPOTrainer) -> dict[str, Any]:
        """TRL gives each prompt once for every sample that it wants."""
        self.llm.update_weights(trainer.accelerator.unwrap_model(trainer.model).state_dict())
        self.llm.wake_up()
        results = self.llm.chat(prompts, self._params, use_tqdm=False)
        self.llm.sleep(level=2)

        prompt_ids = [result.prompt_token_ids for result in results]
        answers = [result.outputs[0] for result in results]
        completion_ids = [answer.token_ids for answer in answers]
        logprobs = [
            [position[token].logprob for token, position in zip(answer.token_ids, answer.logprobs, strict=True)]
            for answer in answers
        ]
        rollouts = zip(prompt_ids, completion_ids, logprobs, strict=True)
        difference = max(largest_difference(trainer.model, *rollout) for rollout in rollouts)
        print(f"Step {trainer.state.global_step}: the logprobs differ from the trainer's by at most {difference:.1e}")
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": logprobs}


@torch.no_grad()
def largest_difference(model: Any, prompt: list[int], completion: list[int], logprobs: list[float]) -> float:
    tokens = torch.tensor([prompt + completion], device=model.device)
    logits = model(tokens[:, :-1], logits_to_keep=len(completion)).logits[0]
    theirs = (logits / TEMPERATURE).log_softmax(-1).gather(1, tokens[0, len(prompt) :, None])[:, 0]
    return (theirs.cpu() - torch.tensor(logprobs)).abs().max().item()


def brevity(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [-len(completion[0]["content"]) / 100 for completion in completions]


def train(model: str, steps: int, max_tokens: int) -> tuple[GRPOTrainer, Rollouts]:
    rollouts = Rollouts(model, max_tokens)
    dataset = Dataset.from_dict({"prompt": [[{"role": "user", "content": question}] for question in QUESTIONS]})
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            max_steps=steps,
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=max_tokens,
            temperature=TEMPERATURE,
            learning_rate=2e-5,
            model_init_kwargs={"dtype": "float32"},
            bf16=False,
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = GRPOTrainer(model, reward_funcs=brevity, args=config, train_dataset=dataset, rollout_func=rollouts)
        trainer.train()
    return trainer, rollouts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=24)
    arguments = parser.parse_args()
    train(arguments.model, arguments.steps, arguments.max_tokens)
