"""Heads draft what their formulas give, and change no bit."""

import shutil
from dataclasses import replace

import huggingface_hub
import msgspec
import numpy as np
import pytest
import torch
from codes import publish
from heads import EAGLE3, MTP, headed
from hub import running_hub
from in_process_cluster import follower_thread
from input_cases import PICTURES, case_of
from sampling_cases import processed_records
from tiny import DEVICES, alone, config_for, engine_for, generate, prompt, record, rewritten
from wire import Wire

from batonserve import BatonError
from batonserve.bench.workloads.adapters import write_adapter
from batonserve.cluster.distributed.rendezvous import gather
from batonserve.cluster.distributed.tensor_parallel import TensorParallelGroup
from batonserve.engine.builder import build_engine, load_kernels, open_model
from batonserve.engine.cache.layout import CacheLayout
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.kernels.tensor import convert
from batonserve.messages import Record
from batonserve.models.cache_spec import FULL, CacheSpec
from batonserve.models.loading.checkpoint import open_checkpoint
from batonserve.settings import Speculative

_QUICK = ("specforge", "safeailab", "speculators", "deepseek-v3", "qwen3.5")
HOT = {"temperature": 6.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
"""A random head is often right where the noise decides."""
RECORDS = [
    record(prompt(length), 30, seed, **options)
    for length in (1, 17, 70)
    for seed, options in ((0, {}), (1, {}), (3, HOT), (5, HOT))
]
_SMALL_POOL = {"max_num_batched_tokens": 40, "max_model_len": 100, "num_gpu_blocks_override": 14, "block_size": 16}


def heads(names=(*EAGLE3, *MTP), quick=_QUICK):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def drafting(model, count=3, /, **more):
    return {"speculative_config": model.config | {"num_speculative_tokens": count, "adaptive": False} | more}


def is_often_right(scheduler):
    return 0.05 * scheduler.drafted_tokens < scheduler.accepted_tokens < scheduler.drafted_tokens


def watch_passes(engine):
    """Each one's first row: its position, its token and its logits."""
    head, download, passes = engine.rank.head_runner.head, engine.kernels.backend.download, []
    draft = head.draft

    def watched(batch, *others):
        logits = draft(batch, *others)
        position, token = (int(download(words)[0]) for words in (batch.positions, batch.tokens))
        passes.append((position, token, convert(download(logits[0]), "float32")))
        return logits

    head.draft = watched
    return passes


@torch.no_grad()
def check_passes(model, passes, tokens, tolerance=1e-3):
    """Gives the positions from which its drafts of two tokens started."""
    states_of, head = model.reference()
    known = states_of(torch.tensor(tokens))
    starts = []
    for first, second in zip(passes[0:12:2], passes[1:12:2], strict=True):
        start = first[0]
        assert (first[1], second[0]) == (tokens[start + 1], start + 1)
        states, following = known[: start + 1], tokens[1 : start + 1]
        for _, token, logits in first, second:
            following = [*following, token]
            state, expected = head(states, torch.tensor(following))
            np.testing.assert_allclose(logits, expected, atol=tolerance)
            states = torch.cat([states, state[None]])
        starts.append(start)
    return starts


@pytest.mark.parametrize("name", heads())
def test_a_head_drafts_what_its_formula_gives_after_a_handoff(checkpoints, name):
    model = headed(checkpoints, name)
    wire = Wire(model.folder, max_num_batched_tokens=16, **drafting(model, 2))
    passes = watch_passes(wire.decode.engine)
    request = record(prompt(41), 24, 3, **HOT)
    wire.send("a", request)
    wire.settle()
    starts = check_passes(model, passes, request.tokens + [step[0] for step in wire.answers["a"]])
    assert starts[0] == 40 and max(np.diff(starts)) > 1 and not wire.decode.report().prefill_tokens


def test_a_head_drafts_what_its_formula_gives_after_a_prefix_hit(checkpoints):
    model = headed(checkpoints, "specforge")
    engine = engine_for(model.folder, True, block_size=4, max_model_len=128, **drafting(model, 2))
    first = record(prompt(9), 24, 3, **HOT)
    request = record([*first.tokens, *(step[0] for step in generate(engine, [first])[0]), 7, 8], 24, 5, **HOT)
    passes = watch_passes(engine)
    engine.scheduler.prefill_tokens = 0
    (answer,) = generate(engine, [request])
    assert check_passes(model, passes, request.tokens + [step[0] for step in answer])
    assert engine.scheduler.prefill_tokens == 2


@pytest.mark.parametrize("name", heads(["specforge", "deepseek-v3", "glm5"], quick=()))
def test_in_triton_a_draft_crosses_segments_of_keys(checkpoints, name):
    model = headed(checkpoints, name)
    engine_config = config_for(model.folder, max_num_seqs=4, max_model_len=64, **drafting(model, 2))
    kernels = TritonKernels(load_kernels(engine_config).backend, engine_config.dimensions, segment=16)
    engine = build_engine(engine_config, kernels)
    passes = watch_passes(engine)
    request = record(prompt(13), 8, 3, **HOT)
    (answer,) = generate(engine, [request])
    starts = check_passes(model, passes[:6], request.tokens + [step[0] for step in answer])
    assert starts[0] == 12


@pytest.mark.parametrize("device", [DEVICES[0], DEVICES[2]])
@pytest.mark.parametrize("name", heads(quick=("specforge", "qwen3.5")))
def test_in_a_crowd_that_is_preempted(checkpoints, name, device):
    model = headed(checkpoints, name)
    sizes = _SMALL_POOL | ({"num_gpu_blocks_override": 20} if "qwen3" in name and "spec" not in name else {})
    expected = alone(engine_for(model.folder, block_size=16, **device), RECORDS)
    engine = engine_for(model.folder, True, **drafting(model) | sizes | device)
    assert generate(engine, RECORDS) == generate(engine, RECORDS) == expected
    assert is_often_right(engine.scheduler) and engine.scheduler.preemptions


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["specforge", "deepseek-v3"])
def test_graphs_draft_what_plain_launches_do(checkpoints, name):
    model = headed(checkpoints, name)
    records = [record(prompt(length), 40, 3, **HOT) for length in (5, 490, 1000)]
    counts = []
    for eager in (False, True):
        engine = engine_for(model.folder, device="cuda", dtype="bfloat16", enforce_eager=eager, **drafting(model))
        counts.append((generate(engine, records), engine.scheduler.drafted_tokens, engine.scheduler.accepted_tokens))
        assert bool(engine.rank.head_runner.graphs) != eager
    assert counts[0] == counts[1] and counts[0][2] > 0.2 * counts[0][1]


@pytest.mark.parametrize("name", heads(["specforge", "deepseek-v3", "qwen3.5", "on-gemma3"], quick=["qwen3.5"]))
def test_through_the_split_new_and_resumed(checkpoints, name):
    model = headed(checkpoints, name)
    expected = alone(engine_for(model.folder), RECORDS[4:])
    wire = Wire(model.folder, **drafting(model))
    for index, (each, answer) in enumerate(zip(RECORDS[4:], expected, strict=True)):
        tokens = each.tokens + [step[0] for step in answer[: index % 3 * 4]]
        wire.send(str(index), Record(tokens, each.prompt_length, each.params))
    wire.settle()
    assert [wire.answers[str(index)] for index in range(8)] == [a[i % 3 * 4 :] for i, a in enumerate(expected)]
    assert is_often_right(wire.decode.engine.scheduler) and not wire.decode.report().prefill_tokens and wire.clean()


@pytest.mark.parametrize("name", heads(["safeailab", "deepseek-v3", "qwen3.5-moe", "on-qwen3.5"], ["safeailab"]))
def test_two_ranks_draft_what_one_does(checkpoints, name):
    model = headed(checkpoints, name)
    records = [*RECORDS[5:8], record(prompt(9), 20, 1, repetition_penalty=1.3, prompt_logprobs=1, **HOT)]
    parallel = {"tensor_parallel_size": 2, "enable_expert_parallel": name == "qwen3.5-moe"}
    engine_config = config_for(model.folder, backend="torch", **parallel | drafting(model))
    first = engine_config.for_rank("decode", 0)
    kernels = load_kernels(first)

    def spawn(invitation):
        return follower_thread(engine_config.for_rank("decode", invitation.rank), invitation, False)

    rank_group = TensorParallelGroup(gather(first, kernels.backend, "127.0.0.1", spawn))
    engine = build_engine(first, kernels, rank_group=rank_group)
    lone = engine_for(model.folder, **drafting(model))
    assert generate(engine, records) == generate(lone, records) == alone(engine_for(model.folder), records)
    assert engine.scheduler.accepted_tokens == lone.scheduler.accepted_tokens > 0
    assert engine.fingerprint == lone.fingerprint
    rank_group.close()


@pytest.mark.parametrize("device", [DEVICES[0], DEVICES[2]])
def test_penalties_grammars_budgets_and_scores(checkpoints, tmp_path, device):
    folder = checkpoints.chatty()
    config = headed(checkpoints, "specforge").changed(tmp_path / "head", eagle_aux_hidden_state_layer_ids=[0, 1, 1])
    records = [*processed_records(folder), record(prompt(9), 30, 1, presence_penalty=2.0, **HOT)]
    engine = engine_for(folder, True, max_num_seqs=64, speculative_config=config | {"adaptive": False}, **device)
    assert generate(engine, records) == alone(engine_for(folder, **device), records)
    assert engine.scheduler.accepted_tokens


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm4-moe", "deepseek-v3"])
def test_beside_quantisation_adapters_routed_experts_and_the_swap_space(checkpoints, tmp_path, name):
    model = headed(checkpoints, name)
    settings = {"quantization": "wint8", "kv_cache_dtype": "int8", "enable_return_routed_experts": True}
    settings |= {"enable_lora": True, "swap_space": 0.01} | _SMALL_POOL
    plain = engine_for(model.folder, **settings)
    adapter = write_adapter(tmp_path / "adapter", plain.runner.model.config, 4, 0)
    records = [record(prompt(50, seed), 20, seed, return_routed_experts=True, **HOT) for seed in range(6)]
    records[::2] = [msgspec.structs.replace(each, adapter=adapter) for each in records[::2]]
    engine = engine_for(model.folder, True, **settings | drafting(model))
    assert generate(engine, records) == generate(engine, records) == alone(plain, records)
    assert is_often_right(engine.scheduler)


@pytest.mark.slow
def test_a_head_that_is_stored_in_float8(checkpoints, tmp_path):
    model = headed(checkpoints, "deepseek-v3")
    packed, _ = publish(model.folder, tmp_path, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    engine = engine_for(packed, True, **drafting(model))
    assert generate(engine, RECORDS[6:8]) == alone(engine_for(packed), RECORDS[6:8])
    assert is_often_right(engine.scheduler)


@pytest.mark.slow
def test_a_head_that_overflows_changes_no_answer(checkpoints, tmp_path):
    """With windows, the level of a block that held the head's values next holds those of one of the model's layers."""
    model = headed(checkpoints, "on-gemma3")
    name = "midlayer.self_attn.v_proj.weight"
    config = model.changed(tmp_path / "head", lambda tensors: tensors | {name: tensors[name].sign() * 3e38})
    engine = engine_for(model.folder, True, speculative_config=config | {"adaptive": False}, **_SMALL_POOL)
    passes = watch_passes(engine)
    assert generate(engine, RECORDS[4:]) == alone(engine_for(model.folder, block_size=16), RECORDS[4:])
    assert engine.scheduler.drafted_tokens and np.isnan(passes[0][2]).any()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3-vl", "qwen3.5"])
def test_on_a_model_that_sees(checkpoints, tmp_path, kind):
    case = case_of(checkpoints, kind)
    sizes = case.engine_config.source.config
    layer = {"num_key_value_heads": sizes.kv_heads, "head_dim": sizes.head_size, "num_attention_heads": sizes.heads}
    config = headed(checkpoints, "specforge").changed(
        tmp_path / "head", eagle_aux_hidden_state_layer_ids=[0, 1, 1], **layer
    )
    records = [case.chat(PICTURES[:count], count, **HOT) for count in range(3)]
    engine = case.engine(load_format="dummy", speculative_config=config | {"adaptive": False})
    assert generate(engine, records) == alone(case.engine(load_format="dummy"), records)
    assert engine.scheduler.accepted_tokens


@pytest.mark.parametrize("name", ["specforge", "safeailab"])
def test_a_head_comes_from_the_hub(checkpoints, tmp_path, monkeypatch, name):
    model = headed(checkpoints, name)
    with running_hub() as hub:
        hub.push(model.head, "trained")
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        constants = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for key, value in (constants | {"HF_HUB_CACHE": str(tmp_path)}).items():
            monkeypatch.setattr(huggingface_hub.constants, key, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        engine = engine_for(model.folder, speculative_config={"model": "team/Mine-EAGLE3", "revision": "trained"})
    assert engine.fingerprint == engine_for(model.folder, **drafting(model)).fingerprint


def test_a_heads_layer_does_not_halve_the_cache_of_a_model_with_windows():
    layers = [CacheSpec.for_window(128), FULL] * 12
    assert len(CacheLayout.of([*layers, FULL], 64, 4096, 0).groups) == 2


def test_blocks_stay_held_while_a_head_writes_to_them(checkpoints):
    model = headed(checkpoints, "specforge")
    engine = engine_for(model.folder, True, **drafting(model))
    sequence = engine.prepare("0", RECORDS[4])
    engine.scheduler.add(sequence)
    while not engine.scheduler.drafted_tokens:
        engine.step()
    engine.scheduler.remove(sequence)
    assert engine.cache.pool.held
    assert not engine.step() and not engine.cache.pool.held


def test_a_full_batch_drafts_nothing_and_pacing_gives_up_on_a_bad_head(checkpoints):
    model = headed(checkpoints, "specforge")
    full = engine_for(model.folder, True, max_num_seqs=2, **drafting(model))
    generate(full, [RECORDS[4], RECORDS[4]])
    assert not full.scheduler.drafted_tokens
    records = [record(prompt(9), 200)]
    paced = engine_for(model.folder, True, **drafting(model, adaptive=True))
    assert generate(paced, records) == alone(engine_for(model.folder), records)
    assert 0 < paced.scheduler.drafted_tokens < 200


def test_new_weights_replace_the_models_own_head(checkpoints, tmp_path):
    model = headed(checkpoints, "glm4-moe")
    other = rewritten(model.folder, tmp_path / "other", {n: x * 1.1 for n, x in open_checkpoint(model.folder).items()})
    engine, fresh = (engine_for(folder, **drafting(model)) for folder in (model.folder, other))
    engine.rank.load(str(other))
    found = []
    for each in engine, fresh:
        passes = watch_passes(each)
        found.append((generate(each, RECORDS[6:7]), [logits.tobytes() for *_, logits in passes]))
    assert found[0] == found[1]


def test_workers_with_other_heads_share_no_kv(checkpoints, tmp_path):
    model = headed(checkpoints, "specforge")
    other = model.changed(tmp_path / "other", lambda tensors: tensors | {"fc.weight": tensors["fc.weight"] * 2})
    configs = None, model.config, other
    assert len({str(engine_for(model.folder, speculative_config=config).fingerprint) for config in configs}) == 3


def test_a_head_whose_files_have_changed_is_refused(checkpoints, tmp_path):
    model = headed(checkpoints, "specforge")
    engine_config = config_for(model.folder, speculative_config=model.changed(tmp_path / "head"))
    opened = open_model(engine_config)
    pinned = replace(engine_config, eagle3=replace(engine_config.eagle3, digest=opened.drafter_digest))
    assert open_model(pinned).drafter_digest == opened.drafter_digest
    model.changed(tmp_path / "other", lambda tensors: tensors | {"fc.weight": tensors["fc.weight"] * 2})
    shutil.copytree(tmp_path / "other", tmp_path / "head", dirs_exist_ok=True)
    with pytest.raises(BatonError, match="changed while it was being loaded"):
        build_engine(engine_config, opened=opened)
    with pytest.raises(BatonError, match="head are not those that the cluster started with"):
        open_model(pinned)
    shutil.rmtree(tmp_path / "head")
    with pytest.raises(BatonError, match="head is not a folder"):
        open_model(pinned)


@pytest.mark.parametrize(("method", "plain_steps"), [("eagle3", 1), ("ngram", 2)])
def test_synthetic_acceptance_gives_so_many_tokens_a_step(checkpoints, method, plain_steps):
    config = {"method": method, "num_speculative_tokens": 3, "adaptive": False, "prompt_lookup_min": 1}
    config |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3}
    folder = headed(checkpoints, "specforge").folder
    engine = engine_for(folder, True, load_format="dummy", max_num_batched_tokens=1024, speculative_config=config)
    generate(engine, [record(list(range(515)), 31, 1)])
    assert engine.steps == plain_steps + 10
    with pytest.raises(BatonError, match="take no real weights"):
        engine.rank.load(str(folder))


@pytest.mark.parametrize(
    ("given", "method"),
    [
        ({"method": "deepseek_mtp"}, "mtp"),
        ({"method": "qwen3_next_mtp"}, "mtp"),
        ({"method": "ernie_mtp", "model": "baidu/ERNIE-4.5-21B-A3B-PT"}, "mtp"),
        ({"model": "AngelSlim/Qwen3-8B_eagle3"}, "eagle3"),
        ({"model": "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B", "draft_tensor_parallel_size": 1}, "eagle3"),
        ({"model": "eagle3/small"}, "draft"),
    ],
)
def test_vllms_spellings(given, method):
    assert Speculative(**given).method == method


def test_what_cannot_be_used_is_refused_with_the_reason(checkpoints, tmp_path):
    model, mtp = headed(checkpoints, "specforge"), headed(checkpoints, "deepseek-v3")
    folders = (tmp_path / str(index) for index in range(99))

    def changed(*tensors, **keys):
        return {"speculative_config": model.changed(next(folders), *tensors, **keys)}

    def without(name):
        return changed(lambda tensors: {key: x for key, x in tensors.items() if name not in key})

    synthetic = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}
    apart = {"data_parallel_size": 2, "enable_expert_parallel": True}
    for folder, settings, message in [
        (model.folder, drafting(mtp), "needs a model with a head of its own"),
        (mtp.folder, drafting(mtp, model="other"), 'leave "model" out'),
        (mtp.folder, drafting(mtp) | apart, "does not run with --data-parallel-size"),
        (mtp.folder, drafting(model), "has latent attention"),
        (model.folder, drafting(model, **synthetic), "needs --load-format dummy"),
        (model.folder, drafting(model, synthetic_acceptance_length=2), "go together"),
        (model.folder, {"speculative_config": {"method": "eagle3"}}, 'needs a "model"'),
        (checkpoints.get(), drafting(model), r"reads the layers \[2, 1, -1\]"),
        (model.folder, changed(num_hidden_layers=2), "2 layers"),
        (model.folder, changed(draft_vocab_size=600), "draft_vocab_size is more than"),
        (model.folder, changed(vocab_size=600), "hidden size of 96 and 600 tokens"),
        (model.folder, changed(num_key_value_heads=4), "4 KV heads of size 64 do not fit"),
        (model.folder, changed(num_key_value_heads=4, head_dim=32) | {"kv_cache_dtype": "int8"}, "more KV heads"),
        (model.folder, changed(speculators_model_type="dflash"), "speculators_model_type is 'dflash'"),
        (model.folder, changed(eagle_config=7), "wrong kind"),
        (model.folder, changed(intermediate_size=80), "config.json implies"),
        (model.folder, without("d2t"), "no tensor d2t"),
        (model.folder, without("hidden_norm"), "is not an EAGLE-3 head"),
        (model.folder, changed(lambda tensors: tensors | {"d2t": tensors["d2t"] + 99}), "d2t must lead"),
    ]:
        with pytest.raises(BatonError, match=message):
            engine_for(folder, **settings)
