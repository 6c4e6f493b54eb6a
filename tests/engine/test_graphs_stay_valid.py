"""A CUDA graph keeps its kernels' addresses and scalars, so neither an update nor a sleep may change one of them.

Launches are recorded and not run, so this needs no GPU.
"""

import zlib

import pytest
from heads import MTP, headed
from rig import BACKEND, HAS_GPU
from tiny import config_for, families, generate, prompt, record, rewritten, trainer_model
from triton.tools.tensor_descriptor import TensorDescriptor

from batonserve.cluster.weights.offline import OfflineWeights
from batonserve.engine.builder import build_engine
from batonserve.kernels.backend import backend_class
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.kernels.gpu.launch import Launcher
from batonserve.kernels.tensor import Tensor
from batonserve.models.loading.checkpoint import open_checkpoint

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the recorder reads tensors on the host")
SETTINGS = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 32, "num_gpu_blocks_override": 64}


class Recorder:
    def __init__(self, monkeypatch):
        backend = backend_class(BACKEND)
        empty = backend.empty

        def zeroed(*args):
            tensor = empty(*args)
            tensor.array[...] = 0
            self._allocated.append(tensor.owner)  # which also keeps its address from being used again
            return tensor

        monkeypatch.setattr(backend, "empty", zeroed)
        monkeypatch.setattr(Launcher, "__call__", self._launch)
        self._allocated, self._launches, self._contents = [], [], []
        self._lasting = 0

    def answer(self, engine):
        """The launches of one answer, and a hash of each tensor that they were given."""
        self._launches, self._contents = [], []
        self._lasting = len(self._allocated)
        generate(engine, [record(prompt(5), 2)])
        return self._launches, self._contents

    def _launch(self, kernel, grid, *args, **options):
        self._launches.append((kernel.fn.__name__, grid, [self._frozen(arg) for arg in (*args, *options.values())]))

    def _frozen(self, arg):
        if not isinstance(arg, Tensor):
            return (arg.base.data_ptr(), arg.shape) if isinstance(arg, TensorDescriptor) else arg
        if any(arg.owner is owner for owner in self._allocated[self._lasting :]):
            return "a graph's own scratch memory"
        self._contents.append(zlib.crc32(arg.array))
        return arg.address, arg.shape, arg.dtype


def triton_engine(folder, **settings):
    engine_config = config_for(folder, enable_sleep_mode=True, **SETTINGS | settings)
    kernels = TritonKernels(backend_class(BACKEND)("cpu"), engine_config.dimensions)
    return build_engine(engine_config, kernels, pipelined=True)


def check(monkeypatch, old, new, update, **settings):
    recorder = Recorder(monkeypatch)
    engine, fresh = (triton_engine(folder, **settings) for folder in (old, new))
    old_launches, old_contents = recorder.answer(engine)
    recorder.answer(fresh)  # so that both have the same left over from an answer
    weights = OfflineWeights(engine, 1)
    weights.sleep(2)
    weights.update(update)
    weights.sleep(1)
    weights.wake_up(None)
    launches, contents = recorder.answer(engine)
    assert launches == old_launches
    assert contents == recorder.answer(fresh)[1] != old_contents


@pytest.mark.parametrize("name", families(quick=("gpt-oss", "deepseek-v3", "qwen3.5")))
def test_a_family(checkpoints, monkeypatch, name):
    old, new = checkpoints.mixture(name), checkpoints.mixture(name, seed=1)
    check(monkeypatch, old, new, trainer_model(new).state_dict())


@pytest.mark.parametrize("quantization", ["wint4", "block_wise_fp8"])
def test_weights_that_are_quantised_as_they_load(checkpoints, monkeypatch, quantization):
    old, new = checkpoints.mixture("deepseek-v3"), checkpoints.mixture("deepseek-v3", seed=1)
    check(monkeypatch, old, new, trainer_model(new).state_dict(), quantization=quantization)


@pytest.mark.slow
@pytest.mark.parametrize("name", MTP)
def test_a_models_own_head(checkpoints, monkeypatch, tmp_path, name):
    model = headed(checkpoints, name)
    config = model.config | {"num_speculative_tokens": 2, "adaptive": False}
    arrays = {key: array * 1.1 for key, array in open_checkpoint(model.folder).items()}
    check(
        monkeypatch, model.folder, rewritten(model.folder, tmp_path / "new", arrays), arrays, speculative_config=config
    )
