import dataclasses

import numpy as np
import pytest
from rig import HAS_GPU
from tiny import config_for

from batonserve.bench.kernels import suite
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.kernels.torch_backend import TorchBackend


@pytest.mark.slow
@pytest.mark.parametrize("codes", ["int8", "float8"])
def test_attention_is_timed_on_a_sound_cache_of_about_half_the_bytes(checkpoints, monkeypatch, codes):
    backend, outputs, attend = TorchBackend("cuda" if HAS_GPU else "cpu"), [], TritonKernels.attention
    engine_config = config_for(checkpoints.get(), device=backend.device, block_size=64, max_model_len=128)
    dimensions = dataclasses.replace(engine_config.dimensions, dtype="float16")
    monkeypatch.setattr(suite, "COLD_BYTES", 1)
    monkeypatch.setattr(suite, "gpu_kernels", lambda _: TritonKernels(backend, dimensions))
    monkeypatch.setattr(TritonKernels, "attention", lambda *args: (attend(*args), outputs.append(args[4])))
    cases = suite.Cases(engine_config)
    case = cases._quantised_attention(codes, 2, 128)
    for work in (case.ours, *case.theirs.values()):
        work(0)
    assert len(outputs) == 2 and all(0.05 < np.abs(backend.download(out)).mean() < 0.6 for out in outputs)
    assert 0.5 < case.bytes / cases._attention(2, 128, 1).bytes < 0.55


@pytest.mark.slow
def test_latent_attention_is_timed_beside_the_expanded_form(checkpoints, monkeypatch):
    backend = TorchBackend("cuda" if HAS_GPU else "cpu")
    engine_config = config_for(checkpoints.mixture("deepseek-v3"), device=backend.device, max_model_len=32)
    dimensions = dataclasses.replace(engine_config.dimensions, dtype="float16")
    monkeypatch.setattr(suite, "COLD_BYTES", 1)
    monkeypatch.setattr(suite, "gpu_kernels", lambda _: TritonKernels(backend, dimensions))
    case = suite.Cases(engine_config)._latent_attention(1, 32, 4)
    case.ours(0)
    assert case.theirs["expanded"](0).shape == (1, 4, 4, 20)
    assert case.operations == 2 * 4 * 4 * (48 + 32) * 30
