"""Times an installed vLLM on the same workloads, in a process that ends before Baton's engine takes the card."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from batonserve.bench.workloads.synthetic import Workload, draw_prompts
from batonserve.bench.workloads.traces import Arrival
from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError
from batonserve.models.loading.shapes import SHAPES

_PROGRAM = Path(__file__).with_name("vllm_program.py")
_PROJECTIONS = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
_GPTQ = {"quant_method": "gptq", "desc_act": False, "sym": True, "modules_in_block_to_quantize": [_PROJECTIONS]}
_QUANTIZATIONS: dict[str, dict[str, Any]] = {
    "block_wise_fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "wint4": _GPTQ | {"bits": 4, "group_size": 128},
    "wint8": _GPTQ | {"bits": 8, "group_size": -1},
    "mxfp4": {"quant_method": "mxfp4"},
}
"""The checkpoints whose weights are like those of Baton's formats."""
_SHARED_SETTINGS = "tensor_parallel_size", "enable_expert_parallel", "gpu_memory_utilization", "kv_cache_dtype"
_WARM_UP = [Arrival(128, 8)] * 256, [Arrival(2048, 2)] * 12
"""vLLM compiles some kernels only when a step first needs them."""


@dataclass(frozen=True)
class Vllm:
    python: str = sys.executable
    batch_invariant: bool = False

    def measure(
        self, engine_config: EngineConfig, workloads: list[Workload], top_p: float | None
    ) -> tuple[str, list[float]]:
        """Its name, with its version and mode, and each workload's seconds."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            job = describe_job(engine_config, workloads, folder) | {"top_p": top_p}
            (folder / "job.json").write_text(json.dumps(job))
            self._run(shutil.copy(_PROGRAM, folder), folder / "job.json", folder / "result.json")
            result = json.loads((folder / "result.json").read_text())
        label = f"vLLM {result['version']}" + (", batch-invariant" if self.batch_invariant else "")
        return label, result["seconds"][len(_WARM_UP) + 1 :: 2]

    def _run(self, *arguments: str | Path) -> None:
        python = shutil.which(self.python)
        if not python:
            raise BatonError(f"--vllm-python {self.python} is not a program.")
        if subprocess.run([python, "-c", "import importlib.util as u; exit(not u.find_spec('vllm'))"]).returncode:
            raise BatonError(f"{python} has no vLLM. Install it, or give --vllm-python the Python that has it.")
        environment = os.environ | {"VLLM_BATCH_INVARIANT": str(int(self.batch_invariant))}
        if subprocess.run([python, *arguments], env=environment, stdout=sys.__stderr__).returncode:
            raise BatonError("vLLM failed, for the reason above.")


def describe_job(engine_config: EngineConfig, workloads: list[Workload], folder: Path) -> dict[str, Any]:
    """The runs are the warm-up, and then for each workload a short one and the one that counts."""
    settings = engine_config.settings
    dimensions = engine_config.dimensions
    source = engine_config.source
    _refuse_unlike(engine_config)
    overrides = dict(source.overrides.config)
    if settings.quantization:
        overrides["quantization_config"] = _QUANTIZATIONS[settings.quantization]
    arguments = {name: getattr(settings, name) for name in _SHARED_SETTINGS} | {
        "model": str(source.folder or folder),
        "load_format": settings.load_format,
        "dtype": dimensions.dtype,
        "max_model_len": dimensions.max_length,
        "max_num_seqs": dimensions.max_seqs,
        "hf_overrides": overrides,
    }
    longest = dimensions.max_length - 8
    runs = [[Arrival(min(each.prompt, longest), each.output) for each in arrivals] for arrivals in _WARM_UP]
    for workload in workloads:
        runs += workload.warm_up, workload.arrivals
    random = np.random.default_rng(0)
    requests = [
        list(zip(draw_prompts(arrivals, dimensions.vocabulary, random), [a.output for a in arrivals], strict=True))
        for arrivals in runs
    ]
    config = None if source.folder else SHAPES[source.origin.lower()]
    return {"config": config, "arguments": arguments, "runs": requests}


def _refuse_unlike(engine_config: EngineConfig) -> None:
    settings = engine_config.settings
    dummy = settings.load_format == "dummy"
    unlike = {
        "--enable-lora": settings.enable_lora,
        "--speculative-config": settings.speculative_config,
        "--data-parallel-size": settings.data_parallel_size > 1,
        "--kv-cache-dtype int8": settings.kv_cache_dtype == "int8",
        "--quantization of real weights": settings.quantization and not dummy,
        f"--quantization {settings.quantization}": settings.quantization not in (None, *_QUANTIZATIONS),
    }
    for setting, given in unlike.items():
        if given:
            raise BatonError(f"--vllm cannot give vLLM the same as {setting}. Leave one of them out.")
