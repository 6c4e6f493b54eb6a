"""What a trainer does with an `LLM`: it gives it tensors, and has it sleep."""

import shutil
import subprocess
import threading

import numpy as np
import pytest
import torch
import triton
from rig import BACKEND, HAS_GPU
from tiny import DEVICES, config_for, generate, prompt, record, trainer_model

from batonserve import LLM, BatonError, SamplingParams
from batonserve.cluster.weights.offline import OfflineWeights
from batonserve.engine.builder import build_engine
from batonserve.kernels import cuda_driver
from batonserve.kernels.backend import backend_class
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.kernels.releasable import Releasable
from batonserve.models.loading.digest import digest
from batonserve.models.loading.host_weights import WeightStaging

SETTINGS = {"backend": BACKEND, "device": "cpu", "cpu_threads": 1, "num_gpu_blocks_override": 64, "max_model_len": 128}
SAMPLED = SamplingParams(seed=1, max_tokens=6, logprobs=2, ignore_eos=True)


def result(llm):
    return llm.generate(prompt(70), SAMPLED, use_tqdm=False)[0]


def answer(llm):
    return result(llm).outputs


@pytest.fixture(scope="module")
def old(checkpoints):
    return checkpoints.get()


@pytest.fixture(scope="module")
def new(checkpoints):
    return checkpoints.get(seed=1)


@pytest.fixture(scope="module")
def answers(old, new):
    return {folder: answer(LLM(folder, **SETTINGS)) for folder in (old, new)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("quantization", [None, "wint4"])
def test_tensors_give_the_bits_and_the_fingerprint_of_their_checkpoint(old, new, device, quantization):
    settings = SETTINGS | device | {"quantization": quantization}
    llm, fresh = LLM(old, **settings), LLM(new, **settings)
    before = answer(llm)
    llm.update_weights(trainer_model(new).to(device["device"]).named_parameters())
    assert answer(llm) == answer(fresh) != before
    assert llm._engine.fingerprint == fresh._engine.fingerprint


def test_each_tensor_is_copied_before_the_next_is_asked_for(old, new, answers):
    def gathered():
        """As FSDP gives them, or PEFT while it has an adapter merged."""
        for name, tensor in trainer_model(new).state_dict().items():
            turned = tensor.T.contiguous().T if tensor.ndim == 2 else tensor
            yield name, turned
            turned.zero_()

    llm = LLM(old, **SETTINGS)
    llm.update_weights(gathered())
    assert answer(llm) == answers[new]
    arrays = {name: tensor.numpy() for name, tensor in trainer_model(old).state_dict().items()}
    llm.update_weights(arrays | {"steps": np.array(7)})
    assert answer(llm) == answers[old]


def test_a_dicts_largest_tensors_are_copied_first_and_the_order_changes_no_hash():
    given = {name: np.full(size, 0.5, np.float32) for name, size in (("small", 1), ("large", 9), ("middle", 4))}
    staging = WeightStaging(backend_class(BACKEND)("cpu"), "float32")
    from_dict, from_pairs = staging.copy(given), staging.copy(given.items())
    assert list(from_dict.arrays) == ["large", "middle", "small"] and list(from_pairs.arrays) == list(given)
    assert {copy.digest.of(copy.arrays).result() for copy in (from_dict, from_pairs)} == {digest(given)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_tensors_of_16_bits(old, new, dtype, tmp_path):
    model = trainer_model(new).to(dtype)
    model.save_pretrained(shutil.copytree(new, tmp_path / "saved", ignore=shutil.ignore_patterns("model*")))
    llm = LLM(old, **SETTINGS)
    llm.update_weights(model.state_dict())
    assert answer(llm) == answer(LLM(tmp_path / "saved", dtype="float32", **SETTINGS))


def test_an_update_that_is_refused_leaves_the_old_weights(old, new, answers):
    def cut_off():
        yield from list(state.items())[:3]
        raise KeyError("the trainer's own")

    state = trainer_model(new).state_dict()
    norm = "model.norm.weight"
    causes = {
        f"no floating-point tensor {norm}": {name: tensor for name, tensor in state.items() if name != norm},
        "has a NaN": state | {norm: state[norm] * np.nan},
        "has the shape": state | {norm: state[norm][1:]},
        "has the type uint8": state | {norm: state[norm].byte()},
        "meta device": state | {norm: state[norm].to("meta")},
        "is a list, and not a tensor": state | {norm: [1.0]},
        "belongs to an adapter": state | {"model.layers.0.mlp.up_proj.lora_A.default.weight": state[norm]},
        "two tensors named": [*state.items(), (norm, state[norm])],
        "one is a Tensor": state.values(),
        "no tensors": iter([]),
        "pairs of a name and a tensor": None,
    }
    llm = LLM(old, **SETTINGS)
    for cause, weights in causes.items():
        with pytest.raises(BatonError, match=cause):
            llm.update_weights(weights)
    with pytest.raises(KeyError, match="trainer's own"):
        llm.update_weights(cut_off())
    assert answer(llm) == answers[old]


@pytest.mark.parametrize("device", DEVICES)
def test_one_bad_value_is_refused_in_a_tensor_of_any_type(old, new, device):
    llm = LLM(old, **SETTINGS | device)
    before = answer(llm)
    state = trainer_model(new).to(device["device"]).state_dict()
    name = "model.layers.1.mlp.up_proj.weight"
    cases = [(kind, np.nan, "a NaN") for kind in (torch.float32, torch.bfloat16, torch.float16)]
    cases += [(torch.bfloat16, -np.inf, "an infinity")]
    cases += [(torch.float32, -3.4e38, "too large")] * (device["dtype"] == "bfloat16")
    for kind, value, cause in cases:
        damaged = state[name].to(kind, copy=True)
        damaged[77, 5] = value
        for tensor in [damaged] if kind is torch.bfloat16 else [damaged, damaged.cpu().numpy()]:
            with pytest.raises(BatonError, match=f"{name} has .*{cause}"):
                llm.update_weights(state | {name: tensor})
    assert answer(llm) == before


def test_a_trainers_loop_of_sleeps(old, new, answers, tmp_path):
    llm = LLM(old, enable_sleep_mode=True, disk_cache_dir=str(tmp_path), **SETTINGS)
    for level in (1, 2):
        answer(llm)
        llm.sleep(level)
        for tags in (["weights"], ["kv_cache"]):
            assert llm.is_sleeping()
            with pytest.raises(BatonError, match=r"asleep\. Call wake_up"):
                answer(llm)
            llm.wake_up(tags=tags)
        assert answer(llm) == answers[old]

    llm.sleep(level=2)
    llm.update_weights(trainer_model(new).state_dict())
    llm.wake_up()
    assert answer(llm) == answers[new]
    llm.sleep(level=2)
    llm.wake_up()
    with pytest.raises(BatonError, match="Call update_weights again"):  # and never the weights of the start
        answer(llm)
    llm.update_weights(folder=old)
    assert answer(llm) == answers[old]


def test_a_write_to_a_slow_disk_does_not_read_the_pool_during_a_sleep(old, tmp_path, monkeypatch):
    llm = LLM(old, enable_sleep_mode=True, disk_cache_dir=str(tmp_path), **SETTINGS)
    writer, going, reads = llm._engine.disk.writer, threading.Event(), []
    carry_out = writer._carry_out
    monkeypatch.setattr(writer, "_carry_out", lambda order: going.wait() and carry_out(order))
    monkeypatch.setattr(llm._engine.disk, "flush", lambda: False)  # as when it has waited in vain
    monkeypatch.setattr(llm._engine.rank.disk._staging, "from_pool", lambda *_: reads.append(llm.is_sleeping()))
    answer(llm)
    llm.sleep()
    going.set()
    assert writer.flush() and not reads
    llm.wake_up()
    answer(llm)
    assert writer.flush() and reads and not any(reads)


def test_weights_that_have_changed_on_disk_are_not_taken_for_those_that_were_dropped(old, new, tmp_path):
    folder = shutil.copytree(old, tmp_path / "model")
    llm = LLM(folder, enable_sleep_mode=True, **SETTINGS)
    llm.sleep(level=2)
    shutil.copytree(new, folder, dirs_exist_ok=True)
    llm.wake_up()
    with pytest.raises(BatonError, match="are not those"):
        answer(llm)


def test_a_process_that_can_sleep_can_still_fork():
    """As a trainer's data loader does. Each range has as many addresses as the machine has memory."""
    ranges = [Releasable(backend_class(BACKEND)("cpu")) for _ in range(4)]
    assert subprocess.run(["true"], preexec_fn=lambda: None).returncode == 0  # without which Python uses vfork
    del ranges


def test_the_small_calls(old):
    llm = LLM(old, **SETTINGS)
    assert [result(llm).num_cached_tokens for _ in range(2)] == [0, 64]
    assert llm.reset_prefix_cache() and not result(llm).num_cached_tokens
    assert llm.get_tokenizer()(["ab", "abc"], truncation=True, max_length=1).input_ids == [[97], [97]]
    assert llm.generate("ab", SAMPLED, use_tqdm=False)[0].prompt_token_ids == [97, 98]
    for call, cause in ((llm.sleep, "enable_sleep_mode"), (lambda: llm.sleep(3), "1 or 2")):
        with pytest.raises(BatonError, match=cause):
            call()
    with pytest.raises(BatonError, match="tags must be"):
        llm.wake_up(["kv"])


def test_the_triton_set_loses_its_weights_in_a_sleep_and_has_them_back_at_the_same_addresses(checkpoints):
    """Without a GPU too, the pages are really given back, and read as zeros afterwards."""
    device = "cuda" if HAS_GPU else "cpu"
    small = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 32, "enable_sleep_mode": True}
    engine_config = config_for(checkpoints.get(num_hidden_layers=1), device=device, **small)
    engine = build_engine(engine_config, TritonKernels(backend_class(BACKEND)(device), engine_config.dimensions))
    weights, request = OfflineWeights(engine, 1), record(prompt(5), 1)
    expected = generate(engine, [request])
    embedding = engine.runner.model._parameters.embedding.data
    for level in (1, 2):
        weights.sleep(level)
        assert not engine.kernels.backend.releasable_bytes
        assert HAS_GPU or not (embedding.array.any() or engine.rank.memory.pool.array.any())
        weights.wake_up(None)
        weights.make_ready()
        assert engine.runner.model._parameters.embedding.data.address == embedding.address
        assert generate(engine, [request]) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("level", [1, 2])
def test_a_sleep_frees_the_card_and_waking_compiles_nothing(level, monkeypatch):
    free = cuda_driver.memory()[0]
    llm = LLM("qwen3-0.6b", load_format="dummy", enable_sleep_mode=True, gpu_memory_utilization=0.5)
    expected = answer(llm)
    awake = free - cuda_driver.memory()[0]
    llm.sleep(level)
    assert free - cuda_driver.memory()[0] < 0.1 * awake
    torch.ones(awake // 2, dtype=torch.uint8, device="cuda")  # a trainer takes those pages, and torch then caches them
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: pytest.fail("compiled while waking"))
    llm.wake_up()
    assert answer(llm) == expected
