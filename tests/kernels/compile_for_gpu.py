"""Launches every kernel on a GPU that is not there, and prints a line of JSON for each that was compiled.

Only CUDA's driver is replaced, so Triton itself refuses what exceeds the card, and Baton answers as it would there.
Most of a compilation comes after memory is allotted. So all cases go that far, and some of each kind go on to a binary.

python tests/kernels/compile_for_gpu.py CAPABILITY SHARED_BYTES [GROUP...]
"""

import dataclasses
import json
import sys
from unittest import mock

import numpy as np
import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options

from batonserve.kernels.adapter_table_sets import table_kernels
from batonserve.kernels.batch import Turns
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.drafting import PLAN_WORDS, Pass
from batonserve.kernels.edits import Edits
from batonserve.kernels.experts import Gating, GroupLimit, Groups, Routing
from batonserve.kernels.gpu.blocks import BlockCopier
from batonserve.kernels.gpu.drafting import TritonDrafting
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.kernels.gpu.sparse.kernel_set import TritonSparse
from batonserve.kernels.gpu.vision import TritonVision
from batonserve.kernels.interface import Dimensions, UpdateNorm
from batonserve.kernels.low_rank import LowRank
from batonserve.kernels.packing import NVFP4, Scheme
from batonserve.kernels.recurrence import RecurrenceWeights, StateShape
from batonserve.kernels.recurrence_sets import recurrence_kernels
from batonserve.kernels.tensor import Tensor, dtype_of
from batonserve.models.loading.quantized.formats import FORMATS
from batonserve.models.loading.quantized.rounding import quantize

HEAD_SIZES = 16, 32, 64, 128, 256
SCHEMES = {name: format.experts or format.dense for name, format in FORMATS.items()} | {
    "Q2_K": Scheme("int4", 16, fractional=True),
    "Q4_K": Scheme("int4", 32, fractional=True),
    "Q5_K": Scheme("int8", 32, fractional=True),
    "Q6_K": Scheme("int8", 16),
    "Q6_K beside Q4_K": Scheme("int8", 16, fractional=True),
    "Q8_0": Scheme("int8", 32),
    "GPTQ of 8 bits": Scheme("int8", 128),
    "NVFP4": NVFP4,
}
"""GGUF's other types, and AWQ, have the codes and groups of one of these."""
WIDTH = 4096


def tensor(*shape, dtype="bfloat16"):
    return Tensor(0, shape, dtype, None)


def words(*shape):
    return tensor(*shape, dtype="int32")


def floats(*shape):
    return tensor(*shape, dtype="float32")


def band_of(name, inputs):
    scheme = SCHEMES[name]
    band = quantize(np.ones((128, inputs), np.float32), scheme)
    if scheme.fractional or name.startswith("GPTQ"):
        band = dataclasses.replace(band, zeros=band.scales)
    if scheme == NVFP4:
        band = dataclasses.replace(band, global_scales=band.scales[:, 0])
    if scheme.activations == "int8":
        band = dataclasses.replace(band, smoothing=np.ones((2, inputs), np.float32))
    return band


def groups_of(count):
    return Groups(words(count), words(count, 2048))


class AbsentGpu:
    """A backend whose tensors have no memory, and Triton's driver for it."""

    device = "cpu"

    def __init__(self, capability, shared_bytes):
        self.capability = capability
        self._case = ""
        self._whole = True
        driver = mock.Mock(get_current_device=lambda: 0, launcher_cls=self._load)
        driver.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        driver.utils.get_device_properties = lambda _: {"max_shared_mem": shared_bytes}
        driver.utils.load_binary = lambda *_: (1, 1, 0, 0, 1024)
        triton.runtime.driver.set_active(driver)

    def card(self):
        return Card("NVIDIA H200" if self.capability == 90 else "absent", divmod(self.capability, 10), 132, 0)

    def empty(self, shape, dtype):
        return tensor(*shape, dtype=dtype)

    zeros = empty

    def upload(self, array):
        return tensor(*array.shape, dtype=dtype_of(array))

    def kernels(self, dtype="bfloat16", head_size=128, block_size=64, kv_codes=None):
        return TritonKernels(self, Dimensions(dtype, 32, 8, head_size, 151936, block_size, 2048, 256, 8192, kv_codes))

    def begin(self, case, whole):
        """What is launched from now on belongs to this case. Unless `whole`, no binary is made of it."""
        self._case = case
        self._whole = whole
        triton.knobs.runtime.add_stages_inspection_hook = None if whole else self._stop_early

    def _stop_early(self, *arguments):
        if not arguments:
            return "allotted", "allotted"  # for the keys of Triton's caches
        _, stages, options, _, capability = arguments

        def allot(module, metadata):
            """The first passes of Triton's `make_llir`."""
            manager = ir.pass_manager(module.context)
            passes.ttgpuir.add_combine_tensor_select_and_if(manager)
            passes.ttgpuir.add_allocate_warp_groups(manager)
            passes.convert.add_scf_to_cf(manager)
            version = get_ptx_version_from_options(options, capability)
            nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, version)
            nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
            manager.run(module, "allot")
            metadata["name"] = module.get_entry_func_name()
            metadata["shared"] = module.get_int_attr("ttg.shared")
            metadata["tmem_size"] = module.get_int_attr("ttg.tensor_memory_size")
            return ""

        stages.update(llir=allot, ptx=lambda *_: "", cubin=lambda *_: b"")

    def _load(self, source, metadata):
        """Triton makes a kernel's launcher, and then checks its needs."""
        needs = {"kernel": metadata.name, "shared": metadata.shared, "tensor": metadata.tmem_size or 0}

        def report(launched):
            print(json.dumps({"case": self._case, "whole": self._whole, "launched": launched, **needs}), flush=True)

        report(launched=False)
        return lambda *_: report(launched=True)


def attention(gpu):
    def attend(case, whole=False, few=8, window=0, cap=0.0, sinks=None, horizons=None, **sizes):
        kernels = gpu.kernels(**sizes)
        dimensions = kernels.dimensions
        qkv, out = (tensor(256, heads * dimensions.head_size, dtype=dimensions.dtype) for heads in (48, 32))
        cache = tensor(16, *dimensions.block_shape, dtype=dimensions.kv_dtype)
        batch = kernels.layout.batch(words(kernels.layout.words), 256, True)
        batch = dataclasses.replace(batch, horizons=horizons)
        gpu.begin(case, whole)
        kernels.rope_store(qkv, None, 0.0, floats(1, dimensions.head_size), batch, cache)
        kernels.attention(qkv, cache, batch, out, window, cap, sinks)
        if few == 1 or kernels.paged.decode_few != kernels.paged.decode_many:
            kernels.attention(qkv[:few], cache, dataclasses.replace(batch, mixed=False), out[:few], window, cap, sinks)

    for codes in (None, "int8", "float8") if gpu.capability >= 89 else (None, "int8"):
        for size in HEAD_SIZES:
            attend(f"heads of {size}, KV in {codes or 'bfloat16'}", size == 64, head_size=size, kv_codes=codes)
    if gpu.capability == 90:  # slow to compile, and the same for all cards
        attend("one sequence", few=1)
    attend("Gemma 2", head_size=256, window=4096, cap=50.0)
    attend("Gemma 3 with images", head_size=256, window=1024, horizons=words(256))
    attend("gpt-oss", head_size=64, window=128, sinks=floats(32))
    attend("the largest block", head_size=256, block_size=128, dtype="float16")
    attend("float32", head_size=256, block_size=128, dtype="float32")


def wide_attention(gpu):
    """In the shapes of DeepSeek V3 and of Gemma 4's full layers."""
    quantized = "float8" if gpu.capability >= 89 else "int8"
    for codes in None, quantized:
        gpu.begin(f"latents in {codes or 'bfloat16'}", whole=not codes or gpu.capability == 90)
        dimensions = Dimensions("bfloat16", 128, 1, 576, 129280, 64, 2048, 256, 8192, codes, latent=512)
        kernels = TritonKernels(gpu, dimensions)
        batch = kernels.layout.batch(words(kernels.layout.words), 256, True)
        cache = tensor(16, *dimensions.block_shape, dtype=dimensions.kv_dtype)
        weights = tensor(512), 1e-6, floats(1, 64), kernels.matrix(tensor(128, 512, 128))
        for rows in 1, 256:
            projected, compressed, queries = tensor(rows, 128 * 192), tensor(rows, 2112), tensor(rows, 128, 576)
            kernels.latent_store(projected, compressed, *weights, batch, cache, queries)
        kernels.norm_leading(compressed, tensor(1536), 1e-6, tensor(256, 1536))
        kernels.latent_attention(queries, cache, batch, tensor(256, 128, 512), 0.1)
    gpu.begin("heads of 512", whole=False)
    kernels = gpu.kernels(head_size=256)
    batch = kernels.layout.batch(words(kernels.layout.words), 256, True)
    kernels.attention(tensor(256, 40 * 512), tensor(16, 2, 4, 64, 512), batch, tensor(256, 32 * 512), copies=2)


def sparse_attention(gpu):
    """In the shape of DeepSeek V3.2, for one row and for many."""
    quantized = "float8" if gpu.capability >= 89 else "int8"
    for codes in None, quantized:
        gpu.begin(f"chosen keys in {codes or 'bfloat16'}", whole=not codes or gpu.capability == 90)
        dimensions = Dimensions("bfloat16", 128, 1, 576, 129280, 64, 256, 256, 8192, codes, latent=512, index_size=128)
        kernels = TritonSparse(gpu, dimensions, 64, 2048)
        layout = TritonKernels(gpu, dimensions).layout
        cache = tensor(16, *dimensions.block_shape, dtype=dimensions.kv_dtype)
        for rows in 1, 256:
            batch = layout.batch(words(layout.words), rows, rows > 1)
            queries, projected = tensor(rows, 64, 128), floats(rows, 192)
            kernels.store(queries, projected, tensor(128), tensor(128), 1e-6, floats(1, 64), batch, cache)
            kernels.choose(queries, projected, batch, cache)
            kernels.attention(tensor(rows, 128, 576), cache, batch, tensor(rows, 128, 512), 0.1)


def packed(gpu):
    """Every format has its largest tile compiled. The commonest has the others too."""
    kernels = gpu.kernels()

    def multiply(name, rows, inputs=WIDTH, outputs=256, experts=0, gated=False, whole=False):
        gpu.begin(f"{name}, {rows} rows of {inputs}, {outputs} outputs, {experts} experts", whole)
        weight = kernels.packed_matrix(band_of(name, inputs)[np.arange(outputs) % 128], experts or 1, gpu.upload)
        width = weight.outputs // 2 if gated else weight.outputs
        if experts:
            kernels.grouped_linear(tensor(rows, inputs), weight, groups_of(experts), tensor(rows, 2, width))
        else:
            kernels.linear(tensor(rows, inputs), weight, tensor(rows, width))

    for name in SCHEMES:
        multiply(name, 2048, gated=name == "block_wise_fp8", whole=name in FORMATS and name != "mxfp4")
    multiply("mxfp4", 16, inputs=2880, outputs=8 * 256, experts=8, gated=True, whole=True)  # as gpt-oss's experts
    if gpu.capability == 90:  # it differs from mxfp4 only in its scales
        multiply("NVFP4", 4, whole=True)
        multiply("wint8", 2048, outputs=4096, gated=True, whole=True)  # these fill the card with its largest tiles
        multiply("mxfp4", 2048, outputs=2 * 6144, experts=2, gated=True)
        multiply("block_wise_fp8", 2048, outputs=2 * 4096, experts=2, whole=True)
        with mock.patch.object(kernels.packed, "persistent", return_value=[]):  # as under a later Triton
            multiply("block_wise_fp8", 2048, gated=True, whole=True)
    multiply("w4a8", 16, inputs=18944, whole=True)  # as Qwen2.5-7B's MLP
    multiply("wint4", 4, whole=True)
    multiply("wint4", 128)
    multiply("wint4", 16, outputs=8 * 1280, experts=8, gated=True)
    multiply("Q6_K", 16)  # small groups take much tensor memory even in a small tile


def dense(gpu):
    for dtype, counts in ("bfloat16", (16, 32, 64, 128, 2048)), ("float32", (2048,)):
        kernels = gpu.kernels(dtype)
        for rows in counts:
            gpu.begin(f"{dtype}, {rows} rows", whole=rows == 16 or (rows == 128 and gpu.capability == 90))
            x = tensor(rows, WIDTH, dtype=dtype)
            for outputs, gated in (1024, False), (16384, False), (8192, True):
                weight = kernels.matrix(tensor(outputs * (1 + gated), WIDTH, dtype=dtype))
                tile = kernels.products.tiles.plain(rows, outputs, gated)
                kernels.products.run_fitted(x, weight, tensor(rows, outputs, dtype=dtype), tile)
            router = kernels.matrix(tensor(64, WIDTH, dtype=dtype))
            kernels.products.run_fitted(x, router, floats(rows, 64), kernels.products.tiles.narrow(rows))
            stack = kernels.matrix(tensor(8, 2048, WIDTH, dtype=dtype))
            for outputs in 1024, 2048:
                kernels.grouped_linear(x, stack, groups_of(8), tensor(rows, 2, outputs, dtype=dtype))


def tuned(gpu):
    """The dense tiles that are shipped for the card."""
    kernels = gpu.kernels()
    uses = {
        (choice.tile, name.endswith("gated")): choice.rows
        for name, choices in kernels.products.tiles.tuned.items()
        for choice in choices
        if "," not in name
    }
    styles = set()
    for (tile, gated), rows in uses.items():
        gpu.begin(f"tuned {tile}", whole=tile.style not in styles)
        styles.add(tile.style)
        weight = kernels.matrix(tensor(12288 * (1 + gated), WIDTH))
        kernels.products.run_fitted(tensor(rows, WIDTH), weight, tensor(rows, 12288), tile)


def recurrence(gpu):
    def mix(case, shape, dtype="bfloat16", whole=False):
        gpu.begin(case, whole)
        kernels = gpu.kernels(dtype)
        recurrence = recurrence_kernels(kernels, shape)
        channels = shape.channels(shape.kv_heads)
        out = tensor(256, shape.heads * shape.value_size, dtype=dtype)
        projected = tensor(256, channels + out.shape[1] + shape.gates * shape.heads, dtype=dtype)
        convolution = tensor(shape.taps, channels, dtype=dtype)
        each = floats(shape.heads)
        if shape.rule == "delta":
            weights = RecurrenceWeights(convolution, None, each, each, gain=floats(shape.value_size))
        else:
            weights = RecurrenceWeights(convolution, convolution[0], each, each, skip=each)
        batch = kernels.layout.batch(words(kernels.layout.words), 256, True)
        cache = tensor(16, *kernels.dimensions.block_shape, dtype=dtype)
        recurrence.mix(projected, projected, weights, batch, cache, out)
        recurrence.norm_groups(out, floats(8, out.shape[1] // 8), 1e-6)

    qwen = StateShape("delta", 32, 16, 128, 128, 4, 8)
    mix("the delta rule", qwen, whole=True)
    mix("the delta rule in float32", qwen, "float32")
    mix("Mamba-2 with the largest state", StateShape("mamba", 256, 8, 256, 64, 4, 8), "float16")
    mix("Mamba-2 with heads of 80", StateShape("mamba", 128, 8, 128, 80, 4, 8))


def adapters(gpu):
    for dtype, rank in ("bfloat16", 16), ("bfloat16", 64), ("bfloat16", 256), ("float32", 256):
        gpu.begin(f"adapters of rank {rank} in {dtype}", whole=rank == 16)
        weights = LowRank(tensor(8, 2**24, dtype=dtype), 0, 2**23, rank, (4096, 1024, 1024), words(6144), floats(1))
        x, out = (tensor(16, width, dtype=dtype) for width in (WIDTH, 6144))
        gpu.kernels(dtype).add_low_rank(x, weights, groups_of(8), out)

        gpu.begin(f"adapters of rank {rank} in {dtype} on the embedding and the head", whole=rank == 16)
        kernels = gpu.kernels(dtype)
        batch = kernels.layout.batch(words(kernels.layout.words), 16, True)
        looked_up = tensor(16, rank, dtype=dtype)
        table_kernels(kernels).look_up(batch, words(16), words(16), weights.store, looked_up)
        kernels.add_low_rank(looked_up, dataclasses.replace(weights, widths=(WIDTH,)), groups_of(8), x)

    gpu.begin("adapters' whole tables", whole=True)
    kernels = gpu.kernels()
    vocabulary = 151936
    x = tensor(16, WIDTH)
    table_kernels(kernels).look_up(batch, words(16), words(16), tensor(4, vocabulary * WIDTH), x)
    kernels.gather(words(16).view((16, 1)), words(16), words(16).view((16, 1)))
    heads = kernels.matrix(tensor(4, vocabulary, WIDTH))
    kernels.grouped_linear(x, heads, groups_of(4), tensor(16, 1, vocabulary))


def rowwise(gpu):
    gpu.begin("rowwise", whole=True)
    kernels = gpu.kernels()
    x = tensor(16, WIDTH)
    batch = kernels.layout.batch(words(kernels.layout.words), 16, True)
    cache = tensor(16, *kernels.dimensions.block_shape)
    kernels.normal(x.shape, 0, 1.0)
    kernels.embed(batch, words(16), kernels.matrix(x), x)
    kernels.overlay(x, words(16), x)
    kernels.join_columns(tensor(2, 16, WIDTH // 2), x)
    kernels.add_norm(x, x, floats(WIDTH), 1e-6, x, 0.5, centred=True)
    kernels.add_norm(
        x, x, floats(WIDTH), 1e-6, x, update_norm=UpdateNorm(floats(WIDTH), 1e-6, False, floats(1)), bias=x
    )
    kernels.norm_heads(x, tensor(24, 128), 1e-6, centred=True)
    kernels.clip(x, 8.0)
    kernels.squared_relu(x)
    kernels.sigmoid_gate(x, tensor(16, 3 * WIDTH), WIDTH)
    kernels.scale_by_position(x, 2048, floats(8192), batch.positions)
    kernels.swiglu(tensor(16, 2 * WIDTH), x, gelu=True)
    kernels.cap(x, 30.0)
    turns = Turns(words(3, 2048), words(64))
    kernels.rope_store(tensor(16, 6144), tensor(2, 128), 1e-6, floats(1, 128), batch, cache, turns)
    kernels.route(floats(16, 61), floats(60), words(16), Routing(60, 4, 1e-12, 4, True), words(16, 8), floats(16, 8))
    rule = Routing(256, 8, 1e-20, 1, sigmoid=True, limit=GroupLimit(8, 4, 2))
    kernels.route(floats(16, 256), floats(256), words(16), rule, words(16, 9), floats(16, 9), floats(256))
    kernels.route(floats(1, 256), None, None, rule, words(1, 9), floats(1, 9), None, groups_of(257))
    biased = kernels.matrix(tensor(8, 2048, WIDTH), tensor(8 * 2048))
    kernels.grouped_linear(x, biased, groups_of(8), tensor(16, 2, 1024), Gating(limit=7.0, alpha=1.702))
    kernels.group(words(512, 8), groups_of(64))
    kernels.combine(tensor(2, 16, 8, WIDTH), words(16, 8), floats(16, 8), x)
    kernels.store_choices(words(16, 8), 4, batch, cache, 0, 2)
    with mock.patch.object(gpu, "download", create=True, return_value=[0]):
        kernels.products.equal(x, x)
    BlockCopier(gpu).copy(words(2, 2, 4096), words(2, 2, 4096), words(1, 2))


def sampling(gpu):
    gpu.begin("sampling", whole=True)
    kernels = gpu.kernels()
    logits = tensor(16, kernels.dimensions.vocabulary)
    draws = kernels.layout.draws(words(kernels.layout.words), 16)
    kernels.sample(logits, draws, words(16))
    for scored in (logits, floats(*logits.shape)):
        kernels.score(scored, draws, words(16), words(16, 4), words(16))
    kernels.edit(logits, Edits(words(16, 8), words(16), words(16), floats(1, 16)), floats(*logits.shape))


def drafting(gpu):
    gpu.begin("a head's drafts", whole=True)
    kernels = TritonKernels(gpu, dataclasses.replace(gpu.kernels().dimensions, shares_keys=True))
    layout = kernels.layout
    batch = layout.batch(words(layout.words), 16, False)
    this = Pass(words(16, PLAN_WORDS), batch, layout.draws(batch.words, 16))
    own = TritonDrafting(gpu, layout.segment)
    own.accept(words(16), words(16), this)
    own.advance(words(16), words(16), this)
    own.spread(tensor(16, 32000), words(151936), tensor(16, 151936))
    kernels.attention(tensor(16, 48 * 128), tensor(16, *kernels.dimensions.block_shape), batch, tensor(16, WIDTH))


def vision(gpu):
    """In ERNIE's shape."""
    gpu.begin("vision", whole=True)
    kernels = TritonVision(gpu)
    x, qkv, vector = tensor(4, 1280), tensor(4, 3840), tensor(1280)
    kernels.shade(tensor(4, 588, dtype="uint8"), tensor(3, 256), tensor(4, 588))
    kernels.layer_norm(x, x, vector, vector, 1e-6, x)
    for kind in "erf", "tanh", "quick":
        kernels.activate(x, kind)
    kernels.rotate(qkv, floats(4, 80), 16)
    kernels.attention(qkv, 0, 16, x)
    kernels.add_rows(x, words(4, 1), None, x)
    kernels.add_rows(x, words(4, 4), floats(4, 4), x)
    kernels.attention(tensor(4, 3456), 0, 16, tensor(4, 1152))  # heads of 72
    gpu.begin("vision in float32", whole=False)
    kernels.attention(floats(4, 3840), 0, 16, floats(4, 1280))


GROUPS = {
    group.__name__: group
    for group in (
        attention,
        wide_attention,
        sparse_attention,
        packed,
        dense,
        tuned,
        recurrence,
        adapters,
        rowwise,
        sampling,
        drafting,
        vision,
    )
}

if __name__ == "__main__":
    absent = AbsentGpu(int(sys.argv[1]), int(sys.argv[2]))
    for name in sys.argv[3:] or GROUPS:
        GROUPS[name](absent)
