"""GGUF models against the checkpoints that they were made from, transformers' loader and the library's expansion."""

import dataclasses

import gguf
import numpy as np
import pytest
import torch
import transformers
from codes import values_of
from gguf_files import Type, convert, expanded, quantized, random_blocks, write
from rig import ALL_SETS, BACKEND, HAS_GPU, Rig
from tiny import MIXTURES, OTHERS, SMOL, alone, config_for, engine_for, generate, prompt, record
from wire import Wire

from batonserve import LLM, BatonError, SamplingParams
from batonserve.bench.workloads.adapters import write_adapter
from batonserve.engine.builder import build_engine
from batonserve.kernels.backend import backend_class
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.kernels.tensor import convert as cast
from batonserve.messages import Record
from batonserve.models.loading.checkpoint import open_checkpoint
from batonserve.models.loading.gguf.blocks import LAYOUTS, QuantizedTensors
from batonserve.models.loading.layouts import standardise
from batonserve.models.loading.source import find_model
from batonserve.models.rope import rotations

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
MODELS = {
    "llama-biased-tied": ("Llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3": ("Llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 1024}}),
    "linear": ("Llama", {"rope_parameters": LINEAR, "max_position_embeddings": 512}),
    "qwen2": ("Qwen2", {"num_attention_heads": 6}),
    "qwen3-yarn": ("Qwen3", {"rope_parameters": YARN, "head_dim": 128}),
    "ernie": ("Ernie4_5", {"head_dim": 128, "num_key_value_heads": 1}),
    **MIXTURES,
    **{name: OTHERS[name] for name in ("mistral", "mixtral", "qwen2-moe", "cohere")},
    "gemma2": ("Gemma2", OTHERS["gemma2"][1] | {"query_pre_attn_scalar": 64}),
}
WIDE = {"hidden_size": 256, "intermediate_size": 256}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
EXPERTS |= {"shared_expert_intermediate_size": 256}
K_MIX = {"0.attn_v": "Q6_K", "1.ffn_up": "Q5_K", "1.attn_k": "Q3_K", "1.attn_o": "Q2_K", "^output": "Q6_K", "": "Q4_K"}
# As in Qwen's files, an expert's inputs are no whole K blocks, and the shared MLP's are.
EXPERT_MIX = {"down_exps": "Q5_0", "down_shexp": "Q6_K", "0.attn_k": "F16", "1.attn_v": "Q8_0", "": "Q4_K"}
RECORDS = [record(prompt(length), 12, seed) for seed, length in enumerate((1, 30, 46, 90))]


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def k_mix(checkpoints, tmp_path_factory):
    """One file, and the same as shards."""
    keys, tensors = convert(checkpoints.get("Llama", **WIDE))
    tensors, folder = quantized(tensors, K_MIX), tmp_path_factory.mktemp("k_mix")
    return *write(folder / "whole.gguf", keys, tensors), write(folder / "s/a.gguf", keys, tensors, split_max_tensors=8)


def logits_of(engine, length=40, steps=3):
    sequence, rows = engine.prepare("0", record(prompt(length), steps, ignore_eos=True)), []
    for _ in engine.run([sequence]):
        rows.append(cast(engine.kernels.backend.download(engine.runner.model.logits[0]), "float32").copy())
    return sequence.tokens, np.stack(rows)


def error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def error_against_transformers(file, engine, **sizes):
    tokens, ours = logits_of(engine)
    config = transformers.AutoConfig.from_pretrained(file.parent, gguf_file=file.name)
    config.update(sizes)  # which it does not read
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        file.parent, gguf_file=file.name, config=config, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        return error(ours, oracle(torch.tensor([tokens[:-1]])).logits[0, -len(ours) :].numpy())


def packed_from(kinds, rows=6, inputs=512):
    """The parts joined, and what the library makes of them."""
    arrays = {f"{index}.{kind}": random_blocks(kind, (rows, inputs), index) for index, kind in enumerate(kinds)}
    for array in arrays.values():
        array[0, :2] = 0  # in most types, a scale of nothing, which leaves only the offset
    parts = {f"{index}.weight": (rows, inputs) for index in range(len(kinds))}
    packed = QuantizedTensors(arrays, None).packed(parts, [(name, np.arange(rows)) for name in parts])
    return packed, np.concatenate([gguf.dequantize(x, Type[name[2:]]) for name, x in arrays.items()])


@pytest.mark.parametrize(
    ("kinds", "codes", "group"),
    [
        *(([kind], f"int{layout.bits}", layout.group) for kind, layout in LAYOUTS.items()),
        (["Q4_K", "Q4_K", "Q6_K"], "int8", 16),
        (["Q2_K", "Q3_K", "Q4_0"], "int4", 16),
        (["Q4_0", "Q8_0", "Q5_0"], "int8", 32),
    ],
)
def test_blocks_are_repacked_without_loss(kinds, codes, group):
    packed, theirs = packed_from(kinds)
    assert (packed.scheme.codes, packed.scheme.group) == (codes, group)
    ours = values_of(packed).astype(np.float32)
    if all(LAYOUTS[kind].zero is not None for kind in kinds):
        assert np.array_equal(ours, theirs)
    else:  # an offset is kept as its quotient by the scale, in float32
        assert np.abs(ours - theirs).max() <= 2**-22 * np.abs(theirs).max()


@pytest.mark.parametrize("kind", ["IQ2_XS", "IQ3_S", "IQ1_S", "TQ2_0"])
def test_other_types_are_rounded_to_eight_bits(kind):
    packed, theirs = packed_from([kind])
    groups = theirs.reshape(-1, 32)
    misses = np.abs(values_of(packed).reshape(-1, 32) - groups).max(1)
    assert (misses <= np.abs(groups).max(1) / 253).all() and groups.any()


@pytest.mark.parametrize("kernels", ALL_SETS[-2:])
@pytest.mark.parametrize("kind", ["Q2_K", "Q4_K"])
def test_sixteen_bit_products_keep_a_zero_s_fraction(kernels, kind):
    rig, (packed, theirs) = Rig(kernels), packed_from([kind], rows=32)
    x, out = rig.values(4, 512), rig.poison(4, 32)
    rig.kernels.linear(rig.put(x), rig.kernels.packed_matrix(packed, 1, rig.backend.upload), out)
    rig.assert_close(rig.get(out), x @ theirs.T)


@pytest.mark.parametrize("name", MODELS)
def test_an_unquantised_file_is_the_model_that_it_was_made_from(checkpoints, tmp_path, name):
    folder = checkpoints.get(MODELS[name][0], **MODELS[name][1])
    (file,) = write(tmp_path / "model.gguf", *convert(folder))
    ours, theirs = (find_model(str(path), dummy=False) for path in (file, folder))
    rope = theirs.config.stack[0].mixer.rope
    stack = [dataclasses.replace(each, mixer=dataclasses.replace(each.mixer, rope=rope)) for each in ours.config.stack]
    assert ours.config.with_stack(stack) == theirs.config
    tables = (rotations(source.config.stack[0].mixer.rope, source.config.head_size, 2048) for source in (ours, theirs))
    assert np.allclose(*tables, 0, 1e-5 if name == "llama3" else 0)
    found, wanted = (standardise(open_checkpoint(each.folder), each.config, "auto") for each in (ours, theirs))
    assert found.keys() == wanted.keys()
    for tensor, array in wanted.items():
        less = int(name == "gemma2" and "norm" in tensor)
        assert np.array_equal(found[tensor] + less, array + less), tensor


def test_an_adapter_fits_a_file_as_it_fits_the_original(checkpoints, tmp_path):
    """A Llama file has the rows of Q and K in another order than the adapter has."""
    (file,) = write(tmp_path / "model.gguf", *convert(folder := checkpoints.get("Llama")))
    (request := record(prompt(30), 4)).adapter = write_adapter(
        tmp_path / "lora", config_for(folder).source.config, 4, 0, 1
    )
    ours, theirs = (generate(engine_for(path, enable_lora=True), [request]) for path in (file, folder))
    assert ours == theirs != generate(engine_for(file), [record(prompt(30), 4)])


def test_mixtral_s_experts_may_be_apart(checkpoints, tmp_path):
    keys, tensors = convert(checkpoints.get("Mixtral", **OTHERS["mixtral"][1]))
    apart = {name: array for name, array in tensors.items() if "_exps" not in name}
    apart |= {n.replace("_exps", f".{e}"): x for n in tensors.keys() - apart.keys() for e, x in enumerate(tensors[n])}
    files = [write(tmp_path / f"{len(each)}.gguf", keys, quantized(each, {"": "Q8_0"}))[0] for each in (tensors, apart)]
    assert engine_for(files[0]).fingerprint == engine_for(files[1]).fingerprint


def test_mixed_k_quants_stay_packed_and_agree_with_transformers(k_mix):
    engine = engine_for(k_mix[0])
    assert error_against_transformers(k_mix[0], engine) < 1e-4
    layers = engine.runner.model._parameters.layers
    schemes = [f"{m.packing.scheme.codes}/{m.packing.scheme.group}" for layer in layers for m in layer.matrices]
    assert schemes == ["int8/16", "int4/32", "int4/32", "int4/32", "int4/16", "int4/16", "int8/32", "int4/32"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "kinds"),
    [
        ("Qwen2", WIDE, {"": "Q4_0"}),
        ("Qwen3", WIDE, {"attn_v": "Q5_1", "": "Q4_1"}),
        ("Gemma2", WIDE | {"query_pre_attn_scalar": 64}, {"embd": "Q6_K", "": "IQ4_XS"}),
        ("Qwen2Moe", WIDE | EXPERTS, EXPERT_MIX),
        ("Qwen3Moe", WIDE | EXPERTS | {"norm_topk_prob": True}, {"": "BF16"}),
    ],
)
def test_against_transformers_loader(checkpoints, tmp_path, family, changes, kinds):
    keys, tensors = convert(checkpoints.get(family, **changes))
    (file,) = write(tmp_path / "model.gguf", keys, quantized(tensors, kinds))
    assert error_against_transformers(file, engine_for(file), head_dim=64, **changes) < 1e-4


@pytest.mark.slow
def test_the_triton_kernels_take_k_quants(k_mix):
    device = "cuda" if HAS_GPU else "cpu"
    engine_config = config_for(k_mix[0], max_num_batched_tokens=16, device=device, dtype="float32", block_size=16)
    engine = build_engine(
        engine_config, TritonKernels(backend_class(BACKEND)(device), engine_config.dimensions), pipelined=False
    )
    assert error(logits_of(engine, 9, 1)[1], logits_of(engine_for(k_mix[0]), 9, 1)[1]) < 1e-4


@pytest.mark.gpu
def test_k_quants_in_bfloat16_on_a_gpu(k_mix):
    engine = engine_for(k_mix[0], device="cuda", dtype="bfloat16", pipelined=False)
    assert error(logits_of(engine, 90, 1)[1], logits_of(engine_for(k_mix[0]), 90, 1)[1]) < 0.05


def test_experts_with_a_shared_mlp_of_another_type(checkpoints, tmp_path):
    keys, tensors = convert(checkpoints.get("Qwen2Moe", **WIDE | EXPERTS))
    typed = quantized(tensors, EXPERT_MIX)
    engines = [engine_for(*write(tmp_path / f"{i}.gguf", keys, x)) for i, x in enumerate((typed, expanded(typed)))]
    assert error(logits_of(engines[0])[1], logits_of(engines[1])[1]) < 1e-5
    first = engines[0].runner.model._parameters.layers[0]
    assert [bool(matrix.packing) for matrix in first.matrices] == [False, True, True, True]  # K is in float16


def test_through_the_split_in_a_crowd_and_resumed_after_a_failure(k_mix):
    whole, shards = k_mix
    expected = alone(engine_for(whole), RECORDS)
    wire = Wire(shards[1], pipelined=False, enable_prefix_caching=False, max_num_batched_tokens=37)
    for index, request in enumerate(RECORDS):
        wire.send(str(index), request)
    wire.settle()
    assert [wire.answers[str(index)] for index in range(4)] == expected
    assert wire.decode.report().kv_bytes_received and not wire.decode.report().prefill_tokens

    # All that survives a worker is the record, and the other worker goes on from it alone.
    for index, (request, answer) in enumerate(zip(RECORDS, expected, strict=True)):
        resumed = Record(request.tokens + [step[0] for step in answer[:5]], request.prompt_length, request.params)
        wire.send(f"split {index}", resumed)
        wire.send(f"other {index}", resumed, to="prefill", prefill=None)
    wire.settle()
    for way in ("split", "other"):
        assert [wire.answers[f"{way} {index}"] for index in range(4)] == [answer[5:] for answer in expected]
    assert wire.clean()


def test_only_an_unquantised_file_can_be_quantised_while_it_loads(checkpoints, k_mix, tmp_path):
    folder = checkpoints.get(MODELS["linear"][0], **MODELS["linear"][1])
    (file,) = write(tmp_path / "model.gguf", *convert(folder))
    ours, theirs = (generate(engine_for(path, quantization="wint4"), RECORDS[:2]) for path in (file, folder))
    assert ours == theirs
    with pytest.raises(BatonError, match="already quantised, as gguf"):
        config_for(k_mix[0], quantization="wint4")


@pytest.mark.slow
def test_smollm2_in_shards_answers_as_its_checkpoint_does(tmp_path):
    keys, tensors = convert(find_model(SMOL, dummy=False).folder, "smollm")
    write(tmp_path / "smol.gguf", keys, quantized(tensors, {"": "BF16"}), split_max_tensors=100)
    chat, params = [{"role": "user", "content": "What is 12 + 30? Réponds."}], SamplingParams(max_tokens=8, seed=1)
    settings = {"device": "cpu", "backend": BACKEND, "max_model_len": 128, "num_gpu_blocks_override": 16}
    ours, theirs = (LLM(model, **settings).chat(chat, params)[0] for model in (tmp_path, SMOL))
    assert (ours.prompt_token_ids, ours.outputs) == (theirs.prompt_token_ids, theirs.outputs)
