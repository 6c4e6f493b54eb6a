"""The program that times vLLM. It runs in vLLM's own environment, so it imports nothing of Baton's.

python vllm_program.py JOB.json RESULT.json
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
import vllm
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader


@register_model_loader("dummy")
class WeightsLikeBatons(DummyModelLoader):
    """vLLM's own dummy weights are nearly zero, which draws less power than real ones, and routes experts unevenly."""

    def load_weights(self, model: torch.nn.Module, model_config: object) -> None:
        super().load_weights(model, model_config)
        for name, weight in model.named_parameters():
            if not weight.is_meta:
                _draw(name, weight.data)


def _draw(name: str, weight: torch.Tensor) -> None:
    """So that a matrix has a deviation of about 0.02, in any format."""
    if weight.dtype == torch.uint8 and "scale" in name:
        weight.fill_(120)  # MXFP4's 2^-7
    elif weight.dtype in (torch.uint8, torch.int32):
        if weight.ndim > 1:
            weight.view(torch.uint8).random_(0, 256)
    elif "norm" in name:
        weight.fill_(1)
    elif "scale" in name:
        weight.fill_(2e-4 if weight.dtype == torch.float32 else 4e-3)  # of FP8, and of 4 bits
    elif weight.element_size() == 1:
        weight.copy_(torch.randn(weight.shape, device=weight.device).mul(100).clamp(-448, 448))
    else:
        weight.normal_(0, 0.02)


def _seconds(llm: vllm.LLM, requests: list[tuple[list[int], int]], top_p: float | None) -> float:
    options: dict[str, Any] = {"temperature": 0.0} if top_p is None else {"top_p": top_p}
    prompts = [{"prompt_token_ids": tokens} for tokens, _ in requests]
    params = [vllm.SamplingParams(max_tokens=out, ignore_eos=True, detokenize=False, **options) for _, out in requests]
    started = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    elapsed = time.perf_counter() - started
    if [len(result.outputs[0].token_ids) for result in results] != [out for _, out in requests]:
        sys.exit("vLLM did not generate all the tokens that were asked for.")
    return elapsed


def main(job_file: Path, result_file: Path) -> None:
    job = json.loads(job_file.read_text())
    if config := job["config"]:
        model_class = getattr(transformers, config["architectures"][0])
        model_class.config_class(**config).save_pretrained(job["arguments"]["model"])
    llm = vllm.LLM(**job["arguments"], skip_tokenizer_init=True, disable_log_stats=True)
    seconds = [_seconds(llm, requests, job["top_p"]) for requests in job["runs"]]
    result_file.write_text(json.dumps({"version": vllm.__version__, "seconds": seconds}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
