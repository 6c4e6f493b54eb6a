"""Quantised checkpoints as their producers write them, each beside a plain one with the weights that it stands for."""

import json
import re
import shutil

import torch
from codes import E2M1
from safetensors.torch import load_file, save_file

_LINEAR = re.compile(r"(_proj(_[a-z]+)?|_mqa|shared_mlp\.\w+)\.weight$")


def load_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def save_copy(source, folder, tensors, **config):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def linear_modules(tensors):
    """A module with a `Linear` for each matrix, under its name. transformers' own experts are not such modules."""
    model = torch.nn.Module()
    for name, weight in tensors.items():
        if _LINEAR.search(name) or name.endswith((".gate.weight", "lm_head.weight")):
            *path, last = name.split(".")[:-1]
            parent = model
            for step in path:
                if not hasattr(parent, step):
                    parent.add_module(step, torch.nn.Module())
                parent = getattr(parent, step)
            parent.add_module(last, torch.nn.Linear(*weight.shape[::-1], bias=False))
            getattr(parent, last).weight.data = weight.clone()
    return model


def calibrate(module):
    """llm-compressor's part: each scale comes from the range of the weights that share it."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments = module.quantization_scheme.weights
    weight = module.weight.data
    if arguments.strategy == "block":
        low, high = (sign * torch.max_pool2d(sign * weight[None], 128, ceil_mode=True)[0] for sign in (-1, 1))
    else:
        low, high = weight.reshape(*module.weight_scale.shape, -1).aminmax(dim=-1)
    global_scale = None
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.data = global_scale = generate_gparam(weight.min(), weight.max())
    module.weight_scale.data, module.weight_zero_point.data = calculate_qparams(low, high, arguments, global_scale)
    for name, parameter in module.named_parameters():
        if name.startswith("input_"):
            parameter.data.fill_(1)


@torch.compiler.set_stance("force_eager")  # the library would compile its FP4 functions, for seconds
def by_compressed_tensors(source, folder, groups, ignore=("lm_head", r"re:.*\.gate$")):
    """`groups` has for each target one of the library's presets, or that with changes to its weights' arguments."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationArgs,
        QuantizationConfig,
        apply_quantization_config,
        preset_name_to_scheme,
    )

    schemes = {}
    for target, group in groups.items():
        preset, changes = (group, {}) if isinstance(group, str) else group
        schemes[f"group_{len(schemes)}"] = scheme = preset_name_to_scheme(preset, [target])
        scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | changes)
    tensors = load_tensors(source)
    model = linear_modules(tensors)
    others = {name: tensor for name, tensor in tensors.items() if name not in model.state_dict()}
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=list(ignore)))
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    packed = save_copy(source, folder / "packed", others | model.state_dict())
    compressor.update_config(packed)
    compressor.decompress_model(model)
    weights = {name: weight.float() for name, weight in model.state_dict().items() if name in tensors}
    return packed, save_copy(source, folder / "plain", others | weights)


def to_float4(values):
    """Two codes a byte, the low nibble first, and what they stand for."""
    levels = torch.tensor(E2M1, dtype=torch.float32)
    codes = (values[..., None] - levels).abs().argmin(-1).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, levels[codes.long()]


def modelopt_nvfp4(weight):
    global_scale = weight.abs().max() / (6 * 448)
    scales = (weight.unflatten(1, (-1, 16)).abs().amax(2) / 6 / global_scale).to(torch.float8_e4m3fn)
    spread = (scales.float() * global_scale).repeat_interleave(16, 1)
    codes, values = to_float4(weight / spread)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": global_scale}, values * spread


def modelopt_fp8(weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def modelopt_fp8_blocks(weight):
    scales = torch.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scales[:, None, :, None]}, codes.float() * spread


def pack_each(source, is_quantised, pack):
    plain = load_tensors(source)
    packed = dict(plain)
    for name in [name for name in plain if name.endswith("_proj.weight") and is_quantised(name)]:
        tensors, plain[name] = pack(packed.pop(name))
        packed |= {name.removesuffix("weight") + kind: tensor for kind, tensor in tensors.items()}
    return packed, plain


def as_modelopt(source, folder, algorithm, in_config=False):
    """With the static scales of activations and of the KV cache, and the first layer's attention left out."""
    pack = {"NVFP4": modelopt_nvfp4, "FP8": modelopt_fp8, "fp8_pb_wo": modelopt_fp8_blocks}[algorithm]
    packed, plain = pack_each(source, lambda name: "layers.0.self_attn" not in name, pack)
    for name in [name for name in packed if name.endswith(".weight_scale")]:
        packed[name.replace("weight_scale", "input_scale")] = torch.tensor(0.01)
    packed["model.layers.1.self_attn.k_proj.k_scale"] = torch.tensor(0.02)
    excluded = ["lm_head", "model.layers.0.self_attn*"]
    if in_config:
        config = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": excluded}
        save_copy(source, folder / "packed", packed, quantization_config=config)
    else:
        options = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": excluded}
        save_copy(source, folder / "packed", packed)
        (folder / "packed/hf_quant_config.json").write_text(json.dumps({"quantization": options}))
    return folder / "packed", save_copy(source, folder / "plain", plain)


def as_modelopt_mixed(source, folder, float4="NVFP4", in_float4=(".experts.",)):
    """The modules with one of these in their names in NVFP4, and the layers' other matrices in FP8."""
    plain = load_tensors(source)
    packed = dict(plain)
    modules = {}
    for name in list(plain):
        is_float4 = any(part in name for part in in_float4)
        if not (is_float4 or _LINEAR.search(name)):
            continue
        algorithm, pack = (float4, modelopt_nvfp4) if is_float4 else ("FP8", modelopt_fp8)
        tensors, plain[name] = pack(packed.pop(name))
        packed |= {name.removesuffix("weight") + kind: tensor for kind, tensor in tensors.items()}
        modules[name.removesuffix(".weight")] = {"quant_algo": algorithm}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": modules}
    quantised = save_copy(source, folder / "packed", packed, quantization_config=config)
    return quantised, save_copy(source, folder / "plain", plain)


def as_gpt_oss(source, folder):
    """Each layer's experts are stacks of random codes, which transformers expands for the plain checkpoint."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain = load_tensors(source)
    packed = dict(plain)
    random = torch.manual_seed(0)
    for name in [name for name in plain if ".experts." in name and name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=random, dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], generator=random, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    quantised = save_copy(source, folder / "packed", packed, quantization_config=config)
    return quantised, save_copy(source, folder / "plain", plain)
