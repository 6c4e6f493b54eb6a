"""Adapters and images keep exactness, and cost others nothing when they cannot be had."""

import shutil

import msgspec
import numpy as np
import pytest
from input_cases import KINDS, PICTURES, case_of
from rig import BACKEND, HAS_GPU
from tiny import DEVICES, alone, config_for, engine_for, generate, prompt, record
from vision_models import picture
from wire import Wire

from batonserve import BatonError
from batonserve.bench.workloads.adapters import write_adapter
from batonserve.engine.builder import build_engine
from batonserve.engine.calibration import quantize_model
from batonserve.kernels.backend import backend_class
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.messages import Adapter
from batonserve.models.loading.checkpoint import open_checkpoint, write_safetensors
from batonserve.settings import make_settings

replace = msgspec.structs.replace


@pytest.mark.parametrize("device", [DEVICES[0], pytest.param(*DEVICES[1].values, marks=pytest.mark.slow), DEVICES[2]])
@pytest.mark.parametrize("kind", KINDS)
def test_whatever_the_engine_does(checkpoints, kind, device):
    case = case_of(checkpoints, kind)
    expected = alone(warm := case.engine(pipelined=False, **device), case.records)
    assert len({repr(answer) for answer in expected}) == len(expected)
    assert generate(warm, case.records) == generate(warm, case.records) == expected

    longest = max(len(each.tokens) for each in case.records) + 16
    sizes = {"max_model_len": longest, "num_gpu_blocks_override": -(-longest // 16), "image_cache_gib": 0}
    crowded = case.engine(pipelined=True, max_num_batched_tokens=7, max_loras=1, **sizes | device)
    assert generate(crowded, case.records) == expected
    assert generate(crowded, case.resumed(expected)) == [answer[5:] for answer in expected]


@pytest.mark.parametrize("kind", KINDS)
def test_through_the_split_new_and_resumed_with_drafts(checkpoints, kind):
    case, drafts = case_of(checkpoints, kind), {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}
    wire = Wire(case.folder, pipelined=False, enable_prefix_caching=False, speculative_config=drafts, **case.settings)
    for index, request in enumerate(requests := [*case.records, *case.resumed(case.expected)]):
        wire.send(str(index), request)
    wire.settle()
    assert [wire.answers[str(i)] for i in range(len(requests))] == case.expected + [a[5:] for a in case.expected]
    assert wire.clean() and not wire.decode.report().prefill_tokens
    if kind != "adapters":
        assert [worker.engine.input_manager.features.encoded for worker in wire.workers.values()] == [len(PICTURES), 0]


def test_a_handoff_outlasts_its_timeout_while_images_are_encoded(checkpoints, monkeypatch):
    case = case_of(checkpoints, "smolvlm")
    wire = Wire(case.folder, pipelined=False, handoff_timeout_seconds=8, **case.settings)
    encode = (encoder := wire.prefill.engine.input_manager.features._encoder).encode

    def slowly(pixels):
        yield from [None] * 20
        return (yield from encode(pixels))

    monkeypatch.setattr(encoder, "encode", slowly)
    wire.send("slow", case.records[2])
    while wire.turn():
        wire.now += 1
    assert wire.now > 40 and wire.answers["slow"] == case.expected[2] and wire.clean()
    assert [worker.engine.input_manager.features.encoded for worker in wire.workers.values()] == [2, 0]


def test_room_for_adapters_changes_no_bit_of_the_base_model(checkpoints):
    case = case_of(checkpoints, "adapters")
    assert alone(engine_for(case.folder), case.records[::4]) == case.expected[::4]


def test_preempted_sequences_give_up_their_slots_and_get_them_back(checkpoints):
    case = case_of(checkpoints, "adapters")
    records = [replace(record(prompt(30, n), 60, n), adapter=case.adapters[n % 3]) for n in range(6)]
    engine = case.engine(pipelined=True, max_model_len=96, num_gpu_blocks_override=9)
    assert generate(engine, records) == alone(engine, records) and engine.scheduler.preemptions


def test_a_busy_adapter_does_not_keep_another_out(checkpoints):
    case = case_of(checkpoints, "adapters")
    engine, ended = case.engine(max_loras=1), []
    generate(engine, case.records[1:3])  # so that no file is waited for

    def add(name, adapter):
        engine.scheduler.add(engine.prepare(name, replace(record(prompt(3), 6), adapter=case.adapters[adapter])))

    for step in range(20):
        add("rare" if step == 2 else "busy", int(step == 2))
        ended += [output.attempt for output in engine.step() if output.finish]
    assert ended[:3] == ["busy", "busy", "rare"]


def test_an_image_is_encoded_only_if_neither_its_kv_nor_its_features_are_kept(checkpoints):
    case = case_of(checkpoints, "smolvlm")
    for room, after_forgetting in ((0.5, 1), (0, 2)):
        engine = case.engine(image_cache_gib=room)
        assert generate(engine, case.records[:1]) == generate(engine, case.records[:1])
        assert engine.input_manager.features.encoded == 1
        assert alone(engine, case.records[:1]) == case.expected[:1]
        assert engine.input_manager.features.encoded == after_forgetting


def test_an_images_features_are_kept_for_each_cache_salt(checkpoints):
    case = case_of(checkpoints, "smolvlm")
    engine, first = case.engine(), case.records[0]
    salted = [replace(first, params=replace(first.params, cache_salt=salt)) for salt in "aba"]
    assert alone(engine, salted) == case.expected[:1] * 3 and engine.input_manager.features.encoded == 2


def test_what_cannot_be_read_is_refused_and_others_go_on(checkpoints, tmp_path):
    case = case_of(checkpoints, "smolvlm")
    changed = write_adapter(tmp_path / "changed", case.engine_config.source.config, 2, 0)
    write_adapter(tmp_path / "changed", case.engine_config.source.config, 2, 1)
    good, wire = case.records[0], Wire(case.folder, pipelined=False, **case.settings)
    bad = {
        "has changed since it was loaded": replace(good, adapter=changed),
        "is not a folder": replace(good, adapter=Adapter(str(tmp_path / "gone"), "0")),
        "image cannot be read": replace(good, images=(replace(good.images[0], file=b"", digest=b"0"),)),
    }
    for name, request in (bad | {"good": good}).items():
        wire.send(name, request)
    wire.settle()
    assert wire.answers == {"good": case.expected[0]} and wire.clean()
    assert [cause in wire.refusals[cause] for cause in bad] == [True] * 3
    with pytest.raises(BatonError, match="has changed"):
        generate(case.engine(), [replace(good, adapter=changed)])

    shutil.rmtree(tmp_path / "changed")
    wire.send(
        "mended", replace(good, adapter=write_adapter(tmp_path / "changed", case.engine_config.source.config, 2, 0))
    )
    wire.settle()
    assert len(wire.answers["mended"]) == 16


def test_a_worker_without_room_or_eyes_says_so(checkpoints):
    engine, case = engine_for(checkpoints.get()), case_of(checkpoints, "smolvlm")
    for request, cause in ((case.records[0], "takes no images"), (case.records[-1], "--enable-lora")):
        with pytest.raises(BatonError, match=cause):
            engine.prepare("", request)


@pytest.mark.slow
def test_on_the_triton_kernels(checkpoints, monkeypatch):
    """They sum in another order than the CPU set."""
    monkeypatch.setattr("batonserve.models.vision.transformer.Transformer.warm_up", lambda _: None)
    case, device = case_of(checkpoints, "ernie-vl"), "cuda" if HAS_GPU else "cpu"
    engine_config = config_for(case.folder, device=device, dtype="float32", **case.settings)
    engine = build_engine(
        engine_config, TritonKernels(backend_class(BACKEND)(device), engine_config.dimensions), pipelined=False
    )
    request = replace(
        case.chat([picture(0, 84, 56)], truncate_prompt_tokens=24, max_tokens=1), adapter=case.adapters[0]
    )
    ((found,),), ((expected,),) = (generate(each, [request]) for each in (engine, case.engine()))
    assert request.images and np.allclose(found[2], expected[2], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ernie-vl", "qwen3-vl-moe", "gemma3"])
def test_a_model_that_sees_is_quantised_and_then_adapted(checkpoints, tmp_path, kind):
    case = case_of(checkpoints, kind)
    settings = make_settings(model=str(case.folder), quantization="wint8", device="cpu", backend=BACKEND)
    quantize_model(settings, None, 0, tmp_path / "small", lambda _: None)
    stored = generate(engine_for(tmp_path / "small", **case.settings), case.records)
    assert stored == alone(case.engine(quantization="wint8"), case.records) != case.expected
    # Where rounding changes a choice of experts, a logprob jumps.
    changes = [abs(ours[0][2][0][1] - theirs[0][2][0][1]) for ours, theirs in zip(stored, case.expected, strict=True)]
    assert np.median(changes) < 0.1


@pytest.mark.parametrize(
    ("kind", "changed"), [("smolvlm", "connector"), ("qwen3-vl", "patch_embed"), ("gemma3", "mm_input_projection")]
)
def test_other_weights_reach_the_encoder_and_its_cache(checkpoints, tmp_path, kind, changed):
    case = case_of(checkpoints, kind)
    other, arrays = shutil.copytree(case.folder, tmp_path / "other"), open_checkpoint(case.folder)
    write_safetensors(other / "model.safetensors", {n: -x if changed in n else x for n, x in arrays.items()})
    generate(engine := case.engine(), case.records[:1])
    engine.rank.load(str(other))
    engine.adopt(engine.rank.fingerprint())
    assert generate(engine, case.records[:1]) == alone(engine_for(other), case.records[:1]) != case.expected[:1]
