"""Checkpoints of compressed-tensors, ModelOpt and gpt-oss: their values, their exactness, and what is refused."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from in_process_cluster import tensor_parallel_engine
from published import as_gpt_oss, as_modelopt, as_modelopt_mixed, by_compressed_tensors, load_tensors, save_copy
from tiny import alone, config_for, engine_for, generate, prompt, record, rewritten
from wire import Wire

from batonserve import BatonError
from batonserve.engine.builder import open_model
from batonserve.engine.teacher_forcing import read_logits
from batonserve.messages import Record
from batonserve.models.loading.checkpoint import open_checkpoint
from batonserve.models.loading.config_reader import read_config
from batonserve.models.loading.layouts import standardise
from batonserve.models.loading.quantized.formats import FORMATS
from batonserve.models.loading.quantized.stored import read_stored

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "tie_word_embeddings": False}
DENSE = "Qwen2", {}
ERNIE = "ernie-moe", {"moe_intermediate_size": 64, "moe_num_experts": 3}
DEEPSEEK = "deepseek-v3", {"moe_intermediate_size": 64, "n_routed_experts": 6}
QWEN = {"num_hidden_layers": 3, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
NEMOTRON = {"num_hidden_layers": None, "moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 96}
GRANITE = "granite4", {"num_hidden_layers": 3, "mamba_n_heads": 8, "shared_intermediate_size": 96}
ALL_BUT_GATES = ["lm_head", r"re:.*gate$", r"re:.*in_proj_[ab]+$"]
RECORDS = [record(prompt(length), 6, seed) for seed, length in enumerate((1, 40))]
BY_32 = {"group_size": 32}
BY_ROW = {"group_size": None, "strategy": "channel"}
ASYMMETRIC = {"symmetric": False, "zp_dtype": torch.int8}
ALL_BUT_ROUTED_EXPERTS = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)"]
DOWN = "model.layers.0.mlp.down_proj"


@dataclass(frozen=True)
class Case:
    write: Callable
    flag: str
    """What vLLM's --quantization calls it."""
    nearest: str
    logits_error: float = 1e-4
    values_error: float = 1e-6
    model: tuple[str, dict] = ERNIE


def library(groups, nearest, ignore=None, **case):
    write = partial(by_compressed_tensors, groups=groups if isinstance(groups, dict) else {"Linear": groups})
    return Case(write if ignore is None else partial(write, ignore=ignore), "compressed-tensors", nearest, **case)


ROUNDS_TO_FP8 = {"logits_error": 0.2}
DECOMPRESSED_IN_BFLOAT16 = {"values_error": 2**-8, "logits_error": 0.03}
CASES = {
    "FP8 by tensor": library("FP8", "block_wise_fp8", **ROUNDS_TO_FP8),
    "FP8 by channel": library("FP8_DYNAMIC", "block_wise_fp8", model=DEEPSEEK, **ROUNDS_TO_FP8),
    "FP8 by block": library("FP8_BLOCK", "block_wise_fp8", model=DENSE, **ROUNDS_TO_FP8),
    "W8A8": library("W8A8", "w8a8", logits_error=0.06),
    "W4A16 as Kimi K2.5": library(("W4A16", BY_32), "wint4", ALL_BUT_ROUTED_EXPERTS, model=DEEPSEEK),
    "W4A16 asymmetric": library(("W4A16_ASYM", {"group_size": 64, "actorder": "weight"}), "wint4"),
    "W4A16 by channel, with routers and head": library(("W4A16", BY_ROW), "wint4", ignore=[]),
    "W8A16": library(("W8A16", BY_32), "wint8"),
    "W8A16 by channel": library(("W8A16", BY_ROW), "wint8"),
    "W8A16 asymmetric": library(("W8A16", BY_32 | ASYMMETRIC), "wint8"),
    "NVFP4": library("NVFP4", "wint4", **DECOMPRESSED_IN_BFLOAT16),
    "MXFP4": library("MXFP4A16", "wint4"),
    "several groups": library(
        {"Linear": ("W4A16", BY_32), "re:.*self_attn.*": "W8A16", "re:.*shared_experts.*": "MXFP4"}, "wint4"
    ),
    "ModelOpt NVFP4": Case(partial(as_modelopt, algorithm="NVFP4"), "modelopt_fp4", "wint4"),
    "ModelOpt NVFP4 in config.json": Case(partial(as_modelopt, algorithm="NVFP4", in_config=True), "modelopt", "wint4"),
    "ModelOpt FP8": Case(partial(as_modelopt, algorithm="FP8"), "modelopt", "block_wise_fp8", **ROUNDS_TO_FP8),
    "ModelOpt FP8 by block": Case(
        partial(as_modelopt, algorithm="fp8_pb_wo"), "modelopt", "block_wise_fp8", model=DENSE, **ROUNDS_TO_FP8
    ),
    "Qwen3.5 in FP8 but for its gates": library(
        "FP8_BLOCK", "block_wise_fp8", ALL_BUT_GATES, model=("qwen3.5-moe", QWEN), **ROUNDS_TO_FP8
    ),
    "Qwen3-Next in W4A16 but for its gates": library(
        ("W4A16", BY_32), "wint4", ALL_BUT_GATES, model=("qwen3-next", QWEN)
    ),
    "Granite 4 in W8A16": library(("W8A16", BY_32), "wint8", model=GRANITE),
    "Nemotron 3 in NVFP4 and FP8": Case(
        as_modelopt_mixed,
        "modelopt",
        "wint4",
        model=("nemotron3-latent", NEMOTRON | {"moe_latent_size": 48}),
        **ROUNDS_TO_FP8,
    ),
    "Qwen3.5 in W4A16_NVFP4 and FP8, with its head": Case(
        partial(as_modelopt_mixed, float4="W4A16_NVFP4", in_float4=(".experts.", ".shared_expert.", "lm_head")),
        "modelopt",
        "wint4",
        model=("qwen3.5-moe", QWEN),
        **ROUNDS_TO_FP8,
    ),
    "gpt-oss": Case(as_gpt_oss, "mxfp4", "mxfp4", model=("gpt-oss", {})),
}
IN_THE_FIRST_TIER = "W4A16 as Kimi K2.5", "ModelOpt NVFP4"
every_case = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in IN_THE_FIRST_TIER else pytest.mark.slow) for name in CASES]
)


@pytest.fixture(scope="module")
def written(checkpoints, tmp_path_factory):
    """Gives a case's quantised checkpoint, and the plain one that it stands for."""

    @functools.cache
    def write(name):
        case = CASES[name]
        family, sizes = case.model
        source = (checkpoints.get if case.model == DENSE else checkpoints.mixture)(family, **SIZES | sizes)
        return case.write(source, tmp_path_factory.mktemp("published"))

    return write


def logits(folder):
    return np.concatenate(list(read_logits(engine_for(folder), prompt(24))))


@pytest.mark.parametrize("name", CASES)
def test_every_matrix_has_the_values_that_its_producer_decompresses(written, name):
    packed, plain = written(name)
    weights = open_model(config_for(packed, quantization=CASES[name].flag)).weights.weights
    expected = standardise(open_checkpoint(plain), read_config(plain), "auto")
    assert len(open_checkpoint(packed)) > len(open_checkpoint(plain))
    for tensor, values in expected.items():
        assert np.allclose(weights._values(tensor, values.shape), values, CASES[name].values_error, 0), tensor
    found, wanted = logits(packed), logits(plain)
    errors = np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    assert np.median(errors) < CASES[name].logits_error  # a few tokens choose other experts


@every_case
def test_the_same_bits_through_the_split_resumed_and_on_two_ranks(written, name):
    folder, _ = written(name)
    expected = alone(engine := engine_for(folder), RECORDS)
    resumed = [
        Record(each.tokens + [step[0] for step in answer[:3]], each.prompt_length, each.params)
        for each, answer in zip(RECORDS, expected, strict=True)
    ]
    wire = Wire(folder, max_num_batched_tokens=19, enable_prefix_caching=False)
    for index, request in enumerate(RECORDS + resumed):
        wire.send(str(index), request)
    wire.settle()
    assert [wire.answers[str(index)] for index in range(4)] == expected + [answer[3:] for answer in expected]
    assert wire.clean() and not wire.decode.report().prefill_tokens
    for by_experts in {False, bool(read_config(folder).experts)}:
        with tensor_parallel_engine(folder, enable_expert_parallel=by_experts) as parallel:
            assert generate(parallel, RECORDS) == expected
            assert parallel.fingerprint == engine.fingerprint


@pytest.mark.parametrize("name", CASES)
def test_dummy_weights_take_the_nearest_format_and_other_flags_are_refused(written, name, caplog):
    folder, _ = written(name)
    assert config_for(folder, load_format="dummy").format == FORMATS[CASES[name].nearest]
    assert f"dummy weights are made as {CASES[name].nearest}" in caplog.text
    with pytest.raises(BatonError, match="already quantised"):
        config_for(folder, quantization="gptq")


def test_dummy_weights_for_gpt_oss_have_their_experts_alone_in_mxfp4(written):
    parameters = engine_for(written("gpt-oss")[0], load_format="dummy").runner.model._parameters
    matrices = [*parameters.layers[1].matrices, parameters.unembedding]
    codes = [matrix.packing and matrix.packing.scheme.codes for matrix in matrices]
    assert codes == [None, None, "float4", "float4", None]


def test_the_config_may_be_inside_text_config(written, tmp_path):
    folder, _ = written("W4A16 as Kimi K2.5")
    inner = {"quantization_config": json.loads((folder / "config.json").read_text())["quantization_config"]}
    moved = rewritten(folder, tmp_path / "model", quantization_config=None, text_config=inner)
    assert read_config(moved).quantized == read_config(folder).quantized is not None


def test_modelopts_weight_only_nvfp4_is_read_as_nvfp4():
    assert read_stored({"quantization": {"quant_algo": "W4A16_NVFP4"}}) == read_stored({"quant_algo": "NVFP4"})


def test_gptq_may_leave_modules_out_by_dynamic_rules():
    config = {"quant_method": "gptq", "bits": 4}
    assert read_stored(config | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}}}) == read_stored(config)


def test_inputs_in_activation_order(checkpoints, tmp_path):
    """The library no longer writes `actorder: group`. So it packs a matrix whose columns are in the groups' order."""
    source = checkpoints.get("Qwen2", **SIZES)
    packed, plain = by_compressed_tensors(source, tmp_path, {DOWN: ("W4A16_ASYM", BY_32)})
    order = torch.randperm(192, generator=torch.manual_seed(0))
    tensors, meant = load_tensors(packed), load_tensors(plain)
    octets = tensors[f"{DOWN}.weight_packed"].view(torch.uint8)
    codes = torch.stack([octets & 15, octets >> 4], -1).flatten(1)[:, order]
    tensors[f"{DOWN}.weight_packed"] = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
    tensors[f"{DOWN}.weight_g_idx"] = (order // 32).int()
    meant[f"{DOWN}.weight"] = meant[f"{DOWN}.weight"][:, order]
    found = logits(save_copy(packed, tmp_path / "ordered", tensors))
    assert np.allclose(found, logits(save_copy(plain, tmp_path / "meant", meant)), atol=1e-4)


def compressed(weights=None, format="pack-quantized", group=None, **keys):
    int4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
    groups = {"group_0": {"targets": ["Linear"], "weights": int4 | (weights or {})} | (group or {})}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups} | keys


FP8 = {"type": "float", "num_bits": 8}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (compressed({"num_bits": 3}), "int3 weights by group of 32 in group_0"),
        (compressed({"group_size": 48}), "int4 weights by group of 48"),
        (compressed({"type": "float", "num_bits": 6}), "float6 weights"),
        (compressed(FP8, "mxfp8-quantized"), "float8 weights by group of 32"),
        (compressed(FP8 | {"group_size": None, "block_structure": [64, 64]}, "float-quantized"), "128 by 128"),
        (compressed(group={"input_activations": FP8}), "int4 weights by group of 32, with float8 activations,"),
        (compressed(group={"output_activations": FP8}), "output_activations in group_0"),
        (compressed(format="marlin-24"), "the format 'marlin-24'"),
        (compressed(format="dense"), "the format 'dense'"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config in the format 'sparse-24-bit"),
        (compressed(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "a transform_config"),
        (compressed(config_groups={}), "no config_groups"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo W4A8_AWQ is not supported"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size of 16, not 32"),
        ({"quant_method": "modelopt"}, "has no quant_algo"),
        ({"quant_algo": "MIXED_PRECISION"}, "needs quantized_layers"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {DOWN: {"quant_algo": "MXFP8"}}}, "quant_algo MXFP8"),
        ({"quant_method": "gptq", "dynamic": {"-:.*attn.*": {}, "+:.*mlp.*": {"bits": 8}}}, "only leave modules out"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "the fmt 'e5m2'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_would_change_the_arithmetic_is_refused_by_name(checkpoints, tmp_path, config, message):
    raw = json.loads((checkpoints.get("Qwen2", **SIZES) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(raw | {"quantization_config": config}))
    with pytest.raises(BatonError, match=message):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("name", "kind", "value", "message"),
    [
        ("MXFP4", "weight_scale", 255, "weight_scale has a NaN"),
        ("MXFP4", "weight_scale", 200, "has an MXFP4 scale of"),
        ("NVFP4", "weight_scale", 0x7F, "weight_scale has a NaN"),
        ("NVFP4", "weight_scale", 0x81, "weight_scale has a negative scale"),
        ("NVFP4", "weight_global_scale", 0, "weight_global_scale must be above 0"),
        ("ModelOpt NVFP4", "weight_scale_2", np.inf, "weight_scale_2 has an infinity"),
        ("ModelOpt NVFP4", "pre_quant_scale", 1, "pre_quant_scale would scale the inputs"),
        ("W8A8", "weight_scale", np.nan, "weight_scale has a NaN"),
        ("W4A16 asymmetric", "weight_zero_point", None, f"no tensor {DOWN}.weight_zero_point"),
    ],
)
def test_a_tensor_that_is_wrong_is_named(written, tmp_path, name, kind, value, message):
    folder, _ = written(name)
    arrays = open_checkpoint(folder)
    old = arrays.pop(f"{DOWN}.{kind}", np.ones(192, np.float32))
    if value is not None:
        arrays[f"{DOWN}.{kind}"] = np.full_like(old, value)
    with pytest.raises(BatonError, match=re.escape(message)):
        engine_for(rewritten(folder, tmp_path / "model", arrays))
