"""Adapters on the embedding and the head keep exactness, and only those with tables of their own take room for them."""

import json
import shutil

import msgspec
import numpy as np
import pytest
from heads import headed
from in_process_cluster import follower_thread
from rig import BACKEND, HAS_GPU
from tiny import DEVICES, alone, config_for, engine_for, generate, prompt, record, rewritten
from wire import Wire

from batonserve import BatonError
from batonserve.bench.workloads.adapters import write_adapter
from batonserve.cluster.distributed.rendezvous import gather
from batonserve.cluster.distributed.tensor_parallel import TensorParallelGroup
from batonserve.engine.builder import build_engine, load_kernels
from batonserve.kernels.backend import backend_class
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.kernels.tensor import convert
from batonserve.models.loading.checkpoint import open_checkpoint, write_safetensors
from batonserve.models.loading.peft import CONFIG, WEIGHTS, identify

replace = msgspec.structs.replace
EMBED, HEAD = "model.embed_tokens", "lm_head"


def noise(seed, *shape):
    return np.random.default_rng(seed).normal(0, 0.1, shape).astype(np.float32)


def factors(seed):
    return {
        f"{EMBED}.lora_embedding_A": noise(seed, 5, 515),
        f"{EMBED}.lora_embedding_B": noise(seed, 96, 5),
        f"{HEAD}.lora_A.weight": noise(seed, 7, 96),
        f"{HEAD}.lora_B.weight": noise(seed, 515, 7),
    }


def copies(source):
    return {f"{name}.base_layer.weight": open_checkpoint(source)[f"{name}.weight"] for name in (EMBED, HEAD)}


def save(folder, source, tensors, **options):
    folder.mkdir(exist_ok=True)
    write_safetensors(folder / WEIGHTS, {f"base_model.model.{name}": array for name, array in tensors.items()})
    (folder / CONFIG).write_text(json.dumps(options))
    return identify(str(folder), config_for(source).source.config, 16)


def request(adapter, length=20, max_tokens=4, seed=0, **options):
    return replace(record(prompt(length), max_tokens, seed, **options), adapter=adapter)


def room_for(*adapters):
    return {"lora_modules": {f"a{index}": adapter.folder for index, adapter in enumerate(adapters)}}


class Case:
    """Its adapters have five tables between them, and share the room that the last one asks for."""

    def __init__(self, source, root):
        self.source = source
        other_head = {f"{HEAD}.base_layer.weight": noise(3, 515, 96)}
        both = {f"{EMBED}.weight": noise(5, 515, 96), f"{HEAD}.weight": noise(6, 515, 96)}
        self.adapters = {
            "none": None,
            "ordinary": write_adapter(root / "ordinary", config_for(source).source.config, 4, 0, strength=0.5),
            "factors": save(root / "factors", source, factors(1)),
            "copy": save(root / "copy", source, factors(2) | {f"{EMBED}.base_layer.weight": noise(2, 515, 96)}),
            "head": save(root / "head", source, factors(3) | other_head),
            "tokens": save(
                root / "tokens",
                source,
                {f"{EMBED}.token_adapter.trainable_tokens_delta": noise(4, 1, 96)},
                trainable_token_indices=prompt(37)[:1],
            ),
            "both": save(root / "both", source, both, modules_to_save=["embed_tokens", "lm_head"]),
        }
        self.settings = room_for(self.adapters["both"]) | {"max_loras": 4, "block_size": 16}
        self.records = [request(adapter, 37, 10, 1) for adapter in self.adapters.values()]
        self.records += [request(self.adapters[name], 9, 10, prompt_logprobs=1) for name in ("factors", "both")]

    def engine(self, **settings):
        return engine_for(self.source, **self.settings | settings)


@pytest.fixture(scope="module")
def case(checkpoints, tmp_path_factory):
    return Case(checkpoints.get(), tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def expected(case):
    return alone(case.engine(), case.records)


def resumed(records, answers):
    return [replace(r, tokens=r.tokens + [step[0] for step in a[:5]]) for r, a in zip(records, answers, strict=True)]


@pytest.mark.parametrize("device", [DEVICES[0], pytest.param(*DEVICES[1].values, marks=pytest.mark.slow), DEVICES[2]])
def test_batches_chunks_cache_hits_and_resumes_change_no_bit(case, device):
    warm = case.engine(pipelined=False, **device)
    expected = alone(warm, case.records)
    assert len({repr(answer) for answer in expected}) == len(expected)
    assert generate(warm, case.records) == generate(warm, case.records) == expected

    crowded = case.engine(
        pipelined=True, max_num_batched_tokens=7, max_model_len=48, num_gpu_blocks_override=7, **device
    )
    assert generate(crowded, case.records) == expected
    assert generate(crowded, resumed(case.records, expected)[:7]) == [answer[5:] for answer in expected[:7]]


def test_room_for_tables_changes_no_bit_of_other_requests(case, expected):
    assert alone(engine_for(case.source), case.records[:1]) == expected[:1]
    roomless = engine_for(case.source, enable_lora=True)
    assert roomless.runner.model.adapters.tables is None
    assert generate(roomless, case.records[:3]) == expected[:3]


def test_through_the_split_new_and_resumed_with_drafts(case):
    records = [request(adapter, 150, 10, 1) for adapter in case.adapters.values()]
    expected = alone(case.engine(), records)
    drafts = {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}
    wire = Wire(case.source, pipelined=False, enable_prefix_caching=False, speculative_config=drafts, **case.settings)
    requests = [*records, *resumed(records, expected)]
    for index, each in enumerate(requests):
        wire.send(str(index), each)
    wire.settle()
    assert [wire.answers[str(i)] for i in range(len(requests))] == expected + [answer[5:] for answer in expected]
    assert wire.clean() and not wire.decode.report().prefill_tokens
    assert wire.decode.engine.scheduler.drafted_tokens


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_several_ranks_give_the_bits_of_one(case, expected, size, monkeypatch):
    monkeypatch.setattr("batonserve.models.adapter_tables._BAND", 10_000)
    engine_config = config_for(case.source, backend="torch", tensor_parallel_size=size, **case.settings)
    first = engine_config.for_rank("decode", 0)
    kernels = load_kernels(first)
    spawn = lambda invitation: follower_thread(engine_config.for_rank("decode", invitation.rank), invitation)  # noqa: E731
    rank_group = TensorParallelGroup(gather(first, kernels.backend, "127.0.0.1", spawn))
    assert generate(build_engine(first, kernels, rank_group=rank_group), case.records) == expected
    rank_group.close()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["specforge", "deepseek-v3"])
def test_a_drafting_head_changes_no_bit(checkpoints, tmp_path, name):
    model = headed(checkpoints, name)
    case = Case(model.folder, tmp_path)
    hot = {"temperature": 6.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    records = [request(adapter, 37, 20, 1, **hot) for adapter in case.adapters.values()]
    engine = case.engine(pipelined=True, speculative_config=model.config | {"adaptive": False})
    assert generate(engine, records) == alone(case.engine(), records)
    assert engine.scheduler.accepted_tokens


@pytest.mark.slow
def test_on_the_triton_kernels(case, expected):
    """They sum in another order than the CPU set."""
    device = "cuda" if HAS_GPU else "cpu"
    settings = case.settings | room_for(*list(case.adapters.values())[1:]) | {"max_loras": 6}
    engine_config = config_for(case.source, device=device, dtype="float32", **settings)
    kernels = TritonKernels(backend_class(BACKEND)(device), engine_config.dimensions)
    records = [request(adapter, 3, 2) for adapter in case.adapters.values()]
    found = generate(build_engine(engine_config, kernels, pipelined=False), records)
    for ours, theirs in zip(found, alone(case.engine(), records), strict=True):
        assert np.allclose([step[2] for step in ours], [step[2] for step in theirs], atol=1e-4)


def test_captured_graphs_serve_adapters_that_come_later(case, expected):
    """A graph replays the kernels that were queued when it was captured, with the same addresses."""
    engine_config = config_for(case.source, max_num_seqs=8, max_num_batched_tokens=16, **case.settings)
    kernels = load_kernels(engine_config)
    engine = build_engine(engine_config, kernels, pipelined=True)
    ends = engine.runner.model._adapted_ends
    calls = []

    class Spy:
        def __init__(self, real):
            self.real = real

        def __getattr__(self, name):
            def call(*arguments):
                calls.append((name, [getattr(argument, "address", None) for argument in arguments]))
                getattr(self.real, name)(*arguments)

            return call

    ends._kernels, ends._table_kernels = Spy(ends._kernels), Spy(ends._table_kernels)
    traces = []
    for adapter in case.adapters.values():
        calls.clear()
        generate(engine, [request(adapter, 3, 2)])
        traces.append(list(calls))
    assert traces[0] and all(trace == traces[0] for trace in traces)


@pytest.mark.parametrize("settings", [{}, {"quantization": "wint8"}])
def test_copies_of_the_bases_tables_take_no_room_and_change_no_bit(case, tmp_path, settings):
    adapter = save(tmp_path, case.source, factors(1) | copies(case.source))
    engine = engine_for(case.source, **room_for(adapter) | settings)
    assert engine.runner.model.adapters.tables is None
    with_copies, without, plain = generate(engine, [request(a) for a in (adapter, case.adapters["factors"], None)])
    assert with_copies == without != plain


def test_copies_are_compared_in_the_models_type(case, tmp_path):
    rounded = {name: convert(table, "bfloat16") for name, table in copies(case.source).items()}
    adapter = save(tmp_path, case.source, rounded)
    assert engine_for(case.source, dtype="bfloat16", **room_for(adapter)).runner.model.adapters.tables is None
    assert len(engine_for(case.source, **room_for(adapter)).runner.model.adapters.tables.store) == 2


def test_on_a_quantised_base(case, expected):
    engine = case.engine(quantization="wint8")
    found = generate(engine, case.records)
    assert found == alone(engine, case.records)
    assert all(ours != unrounded for ours, unrounded in zip(found, expected, strict=True))


def test_without_room_a_table_is_refused_with_the_cause_and_others_go_on(case, expected, tmp_path):
    tables = {name: table.copy() for name, table in copies(case.source).items()}
    tables[f"{HEAD}.base_layer.weight"][-1, -1] += 1e-6
    causes = {
        "lm_head is in modules_to_save": case.adapters["both"],
        "copy of lm_head differs": save(tmp_path, case.source, tables),
        "trainable_token_indices change": case.adapters["tokens"],
    }
    wire = Wire(case.source, pipelined=False, enable_lora=True)
    for cause, adapter in causes.items():
        wire.send(cause, request(adapter))
    wire.send("good", case.records[2])
    wire.settle()
    assert wire.answers == {"good": expected[2]} and wire.clean()
    assert all(cause in wire.refusals[cause] and "--max-lora-tables" in wire.refusals[cause] for cause in causes)


def test_the_setting_makes_room_for_adapters_that_come_later(case, expected):
    engine = engine_for(case.source, enable_lora=True, max_lora_tables=1)
    assert generate(engine, case.records[3:6]) == expected[3:6]
    with pytest.raises(BatonError, match=r"room for 1\. Start with --max-lora-tables 2"):
        generate(engine, case.records[6:7])
    assert case.engine(max_lora_tables=0).runner.model.adapters.tables is None


def test_a_tied_model_refuses_two_different_copies(checkpoints, case, tmp_path):
    source = checkpoints.get(tie_word_embeddings=True)
    with pytest.raises(BatonError, match="this one ties them"):
        generate(engine_for(source, enable_lora=True), [request(save(tmp_path, source, copies(case.source)))])


def test_after_a_change_of_weights_adapters_give_what_a_fresh_start_gives(case, tmp_path):
    arrays = open_checkpoint(case.source)
    new = rewritten(
        case.source, tmp_path / "new", arrays | {f"{name}.weight": noise(9, 515, 96) for name in (EMBED, HEAD)}
    )
    records = [*case.records, request(save(tmp_path / "adapter", case.source, factors(1) | copies(case.source)))]
    engine = case.engine(max_loras=8)
    before = generate(engine, records)
    engine.rank.load(str(new))
    engine.adopt(engine.rank.fingerprint())
    after = generate(engine, records[::-1])[::-1]
    assert after == alone(engine_for(new, **case.settings), records)
    assert after[-1] == before[-1] and after[2] != before[2]


@pytest.mark.parametrize("fate", ["removed", "overwritten"])
def test_only_trained_tokens_need_the_bases_files_later(case, expected, tmp_path, fate):
    source = shutil.copytree(case.source, tmp_path / "model")
    adapter = save(tmp_path / "adapter", case.source, factors(1) | copies(case.source))
    engine = engine_for(source, **case.settings)
    shutil.rmtree(source)
    if fate == "overwritten":
        rewritten(case.source, source, {name: -array for name, array in open_checkpoint(case.source).items()})
    assert generate(engine, [replace(case.records[2], adapter=adapter)]) == expected[2:3]
    assert not engine.input_manager.read(adapter).tables
    with pytest.raises(BatonError, match="save_embedding_layers=True"):
        generate(engine, [request(case.adapters["tokens"])])


def test_the_host_keeps_twice_the_tables_that_the_device_does(case):
    engine = case.engine()
    alone(engine, case.records[:7])
    kept = [read.result() for read in engine.input_manager.adapters._recent.values()]
    assert [len(each.tables) for each in kept] == [0, 0, 1, 1, 2]


def test_every_part_of_a_table_enters_the_digest(case, tmp_path):
    table = noise(0, 515, 96)
    tokens = {f"{EMBED}.token_adapter.trainable_tokens_delta": table[:1]}
    adapters = [
        ({f"{HEAD}.weight": table}, {}),
        ({f"{HEAD}.weight": table}, {"modules_to_save": ["lm_head"]}),
        ({f"{HEAD}.weight": -table}, {}),
        ({f"{EMBED}.weight": table}, {}),
        (tokens, {"trainable_token_indices": [1]}),
        (tokens, {"trainable_token_indices": [2]}),
    ]
    assert len({save(tmp_path, case.source, tensors, **options).digest for tensors, options in adapters}) == 6


def test_the_digest_of_an_adapter_without_tables_is_the_one_that_clusters_have_stored(case, tmp_path):
    up = "model.layers.0.mlp.up_proj"
    tensors = {
        f"{up}.lora_A.weight": np.ones((2, 96), np.float32),
        f"{up}.lora_B.weight": np.ones((160, 2), np.float32),
    }
    assert save(tmp_path, case.source, tensors).digest == "d7242e3ee1660e516841b8faa6a3ef12"
