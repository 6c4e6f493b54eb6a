"""What quantised matrices stand for, by plain formulas, and checkpoints in other projects' formats."""

import functools
import json
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

HADAMARD = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 7) / np.sqrt(128)
E2M1 = np.array([(-1) ** s * (2.0 ** (e - 1) * (1 + m / 2) if e else m / 2) for s, e, m in np.ndindex(2, 4, 2)])


def from_float8(bits):
    return torch.tensor(bits).view(torch.float8_e4m3fn).double().numpy()


def values_of(packed):
    """[outputs, padded inputs]"""
    codes = from_float8(packed.codes) if packed.scheme.codes == "float8" else packed.codes.astype(np.float64)
    if packed.scheme.codes == "float4":
        codes = E2M1[packed.codes]
    if packed.global_scales is not None:
        codes = codes * packed.global_scales[:, None]
    if packed.scheme.codes == "int2":
        words = np.floor(codes * packed.lines[:, :1] + packed.lines[:, 1:] + 0.5).astype(int)
        codes = np.stack([(words >> shift & 63) - 32 for shift in (9, 6, 3, 0)], -1).reshape(len(words), -1)
    group = np.arange(codes.shape[1]) // (packed.scheme.group or codes.shape[1])
    return (codes - (0 if packed.zeros is None else packed.zeros[:, group])) * packed.scales[:, group]


def rounded(x, kind):
    """Each row on a scale of its own."""
    scale = np.maximum(np.abs(x).max(-1, keepdims=True), 1e-30) / (127 if kind == "int8" else 448)
    if kind == "int8":
        return np.floor(x / scale + 0.5) * scale
    return torch.tensor(x / scale).to(torch.float8_e4m3fn).double().numpy() * scale


def untied(x):
    """With 0 for each value that lies halfway between two of its span's float8 codes, and may round either way."""
    spans = x.reshape(-1, 128)
    scaled = torch.tensor(448 * spans / np.abs(spans).max(1, keepdims=True))
    below, above = ((scaled * (1 + nudge)).to(torch.float8_e4m3fn).float().numpy() for nudge in (-1e-5, 1e-5))
    return np.where(below == above, spans, 0).reshape(x.shape)


def product(x, packed):
    weights, scheme = values_of(packed), packed.scheme
    x = x if packed.order is None else x[:, packed.order]
    x = x if packed.smoothing is None else (x - packed.smoothing[0]) * packed.smoothing[1]
    spans = np.pad(x, ((0, 0), (0, weights.shape[1] - x.shape[1]))).reshape(-1, 128)
    spans = spans @ HADAMARD if scheme.rotated else spans
    x = (rounded(spans, "float8") if scheme.activations == "float8" else spans).reshape(len(x), -1)
    x = rounded(x, "int8") if scheme.activations == "int8" else x
    return x @ weights.T + (0 if packed.bias is None else packed.bias)


def words(fields, bits, places=None):
    """Pack the last axis into int32. Field `i` of a word is the element `places[i]` of its run."""
    runs = fields.long().reshape(*fields.shape[:-1], -1, 32 // bits)[..., places or slice(None)]
    return (runs << torch.arange(0, 32, bits)).sum(-1).int().contiguous()


def in_groups(weight, bits, group, order):
    """Codes [in, out], and zeros and scales [groups, out], and the weights that they stand for."""
    grouped = weight.T[order].reshape(-1, group, len(weight))
    low, high = grouped.amin(1), grouped.amax(1)
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = (-low / scales).round().clamp(1, 2**bits - 1)
    owners = order.argsort() // group
    codes = ((weight.T / scales[owners]).round() + zeros[owners]).clamp(0, 2**bits - 1)
    return codes, zeros, scales, owners, ((codes - zeros[owners]) * scales[owners]).T


def gptq(weight, bits, group_size, desc_act=False, checkpoint_format="gptq", **_):
    inputs = weight.shape[1]
    order = torch.randperm(inputs, generator=torch.manual_seed(0)) if desc_act else torch.arange(inputs)
    codes, zeros, scales, owners, meant = in_groups(weight, bits, inputs if group_size < 0 else group_size, order)
    tensors = {"qweight": words(codes.T, bits).T, "qzeros": words(zeros - int(checkpoint_format == "gptq"), bits)}
    return tensors | {"scales": scales, "g_idx": owners.int()}, meant


def awq(weight, group_size, **_):
    codes, zeros, scales, _, meant = in_groups(weight, 4, group_size, torch.arange(weight.shape[1]))
    places = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(codes, 4, places), "qzeros": words(zeros, 4, places), "scales": scales}, meant


def fp8(weight, weight_block_size=None, format=None, **_):
    if weight_block_size:
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
    else:
        scales = spread = (weight.abs().amax(1, keepdim=True) if format else weight.abs().max()) / 448
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {
        "weight": codes,
        "weight_scale_inv" if weight_block_size else "weight_scale": scales,
    }, codes.float() * spread


def publish(source, folder, config):
    """Gives a quantised copy of a checkpoint, and a plain one with the weights that its codes stand for."""
    pack = {"gptq": gptq, "awq": awq}.get(config["quant_method"], fp8)
    plain = {name: tensor for file in source.glob("*.safetensors") for name, tensor in load_file(file).items()}
    packed = dict(plain)
    for name in [name for name in plain if name.endswith("_proj.weight") and "layers.1.self_attn.o_" not in name]:
        tensors, plain[name] = pack(packed.pop(name), **config)
        packed |= {name.removesuffix("weight") + kind: tensor for kind, tensor in tensors.items()}
    for kind, tensors, more in (("packed", packed, {"quantization_config": config}), ("plain", plain, {})):
        copy = shutil.copytree(source, folder / kind, ignore=shutil.ignore_patterns("model*"))
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, copy / "model.safetensors")
        (copy / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | more))
    return folder / "packed", folder / "plain"
