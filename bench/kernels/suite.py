"""`baton bench kernels`: each kernel beside torch's best and the physical limit, all replayed as graphs."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from rich.table import Table
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from batonserve.bench.kernels.inputs import COLD_BYTES, gpu_kernels, scattered_batch
from batonserve.bench.kernels.limits import Ceilings, graph_seconds, measure_ceilings
from batonserve.bench.kernels.recurrence import time_recurrence
from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError
from batonserve.kernels import draws
from batonserve.kernels.gpu.blocks import BlockCopier
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.kernels.tensor import Tensor
from batonserve.kernels.torch_backend import as_torch
from batonserve.models.layers.latent_attention import LatentAttention

Work = Callable[[int], object]
"""Takes the index of the set of inputs to use."""
LONGEST, MOST_ROWS, MOST_SEQUENCES = 32768, 8192, 256
_LATENT_STEPS = (1, 8192, 8192), (1, LONGEST, 8192), (1, 1024, 1), (64, 2048, 1), (16, 8192, 1), (1, LONGEST, 1)
"""Sequences, their length, and the tokens of each that the step has."""


@dataclass(frozen=True)
class Case:
    kernel: str
    size: str
    operations: float
    bytes: float
    ours: Work
    theirs: dict[str, Work]


class Cases:
    """Each case has enough sets of inputs that none is still in L2 when its turn comes again."""

    def __init__(self, engine_config: EngineConfig) -> None:
        self.kernels = gpu_kernels(engine_config)
        self._config = engine_config.source.config
        self._block_shape = engine_config.block_shape

    def __iter__(self) -> Iterator[Case]:
        for name, (outputs, inputs) in self._config.products.items():
            for rows in (1, 16, 256) if name == "logits" else (1, 16, 256, MOST_ROWS):
                yield self._product(name, rows, outputs, inputs)
        if self._config.latent:
            for sequences, length, count in _LATENT_STEPS:
                yield self._latent_attention(sequences, length, count)
            return
        for sequences, length in ((4, 2048), (1, 8192)):
            yield self._attention(sequences, length, length)
        for sequences, length in ((1, 1024), (64, 2048), (1, LONGEST)):
            yield self._attention(sequences, length, 1)
        for codes in ("int8", "float8") if self.kernels.backend.card().capability >= (8, 9) else ("int8",):
            for sequences, length in ((16, 8192), (MOST_SEQUENCES, 2048), (1, LONGEST)):
                yield self._quantised_attention(codes, sequences, length)
        yield from (self._norm(), self._swiglu(), self._rope(), self._sampling(0.0), self._sampling(1.0), self._copy())

    def _sets(self, moved: float, *shape: int, deviation: float = 1.0) -> list[Tensor]:
        return [self.kernels.normal(shape, key, deviation) for key in range(rounds(moved))]

    def _normal(self, *shape: int) -> Tensor:
        return self.kernels.normal(shape, 99, 1.0)

    def _product(self, name: str, rows: int, outputs: int, inputs: int) -> Case:
        gated = name == "gate_up"
        x, whole, half = self._normal(rows, inputs), self._normal(rows, outputs), self._normal(rows, outputs // 2)
        moved = x.nbytes + 2 * outputs * inputs + (half if gated else whole).nbytes
        weights = [self.kernels.matrix(weight) for weight in self._sets(moved, outputs, inputs, deviation=0.02)]

        def ours(i: int) -> None:
            if gated:
                self.kernels.gated_linear(x, weights[i], whole, half)
            else:
                self.kernels.linear(x, weights[i], whole)

        def theirs(i: int) -> torch.Tensor:
            product = functional.linear(as_torch(x), as_torch(weights[i].data))
            return _torch_swiglu(product) if gated else product

        return Case(name, f"{rows} rows", 2 * rows * outputs * inputs, moved, ours, {"cuBLAS": theirs})

    def _attention(self, sequences: int, length: int, count: int) -> Case:
        config, batch = self._config, scattered_batch(self.kernels, sequences, length, count)
        qkv, out = (
            self._normal(sequences * count, width)
            for width in (config.products["qkv"][0], config.products["output"][1])
        )
        moved = 4 * sequences * length * config.kv_heads * config.head_size + 2 * out.nbytes
        caches = self._sets(moved, sequences * length // self._block_shape[2], *self._block_shape)
        # torch gets contiguous keys. To decode, a KV head's query heads are its rows, so that it reads them once.
        heads, rows = (config.heads, count) if count > 1 else (config.kv_heads, config.heads // config.kv_heads)
        query = as_torch(self._normal(sequences, heads, rows, config.head_size))

        def theirs(backend: SDPBackend, i: int) -> torch.Tensor:
            keys, values = as_torch(caches[i]).view(2, sequences, config.kv_heads, length, config.head_size)
            with sdpa_kernel(backend):
                return functional.scaled_dot_product_attention(
                    query, keys, values, is_causal=count > 1, enable_gqa=True
                )

        backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention": SDPBackend.FLASH_ATTENTION}
        return Case(
            "prefill attention" if count > 1 else "decode attention",
            f"{sequences} × {length}",
            4 * out.size * (length - count / 2),
            moved,
            lambda i: self.kernels.attention(qkv, caches[i], batch, out),
            {name: functools.partial(theirs, backend) for name, backend in backends.items()},
        )

    def _latent_attention(self, sequences: int, length: int, count: int) -> Case:
        """The last `count` tokens of each. A prompt's are timed beside the expanded form, which is not exact."""
        config = self._config
        attention = config.parts(LatentAttention)[0]
        batch = scattered_batch(self.kernels, sequences, length, count)
        queries = self._normal(sequences * count, config.heads, config.head_size)
        out = self._normal(sequences * count, config.heads, config.latent)
        moved = 2 * sequences * length * config.head_size + queries.nbytes + out.nbytes
        caches = self._sets(moved, sequences * length // self._block_shape[2], *self._block_shape)
        theirs: dict[str, Work] = {}
        if count > 1:
            sizes = (count, attention.qk_head_dim), (length, attention.qk_head_dim), (length, attention.v_head_dim)
            query, keys, values = (as_torch(self._normal(sequences, config.heads, *size)) for size in sizes)

            def expanded(_: int) -> torch.Tensor:
                """In two calls, as engines do it: torch has no fast kernel for a prompt that has a history."""
                attend = functools.partial(functional.scaled_dot_product_attention, query)
                if count < length:
                    attend(keys[:, :, :-count], values[:, :, :-count])
                return attend(keys[:, :, -count:], values[:, :, -count:], is_causal=True)

            theirs["expanded"] = expanded
        return Case(
            "latent prefill attention" if count > 1 else "latent decode attention",
            f"{sequences} × {length}",
            2 * (queries.size + out.size) * (length - count / 2),
            moved,
            lambda i: self.kernels.latent_attention(queries, caches[i], batch, out, attention.qk_head_dim**-0.5),
            theirs,
        )

    def _quantised_attention(self, codes: Any, sequences: int, length: int) -> Case:
        """Beside our own over a 16-bit cache. One block of real codes and scales is repeated."""
        backend, plain, size = self.kernels.backend, self._attention(sequences, length, 1), self._config.head_size
        kernels = TritonKernels(backend, dimensions := replace(self.kernels.dimensions, kv_codes=codes))
        block, tokens = backend.zeros((1, *dimensions.block_shape), codes), dimensions.block_size
        turns, width = backend.upload(np.full((tokens, size), 0.5**0.5, np.float32)), self._config.products["qkv"][0]
        filling = scattered_batch(kernels, 1, tokens, tokens)
        kernels.rope_store(self._normal(tokens, width), None, 0.0, turns, filling, block)
        blocks = np.repeat(backend.download(block), sequences * length // tokens, 0)
        caches = [backend.upload(blocks).view(blocks.shape, codes) for _ in range(rounds(blocks.nbytes))]
        qkv, out = self._normal(sequences, width), self._normal(sequences, self._config.heads * size)
        batch = scattered_batch(kernels, sequences, length, 1)
        ours: Work = lambda i: kernels.attention(qkv, caches[i], batch, out)  # noqa: E731
        theirs: dict[str, Work] = {"ours in 16 bits": lambda i: plain.ours(i % rounds(plain.bytes))}
        return Case(f"decode attention, {codes}", plain.size, plain.operations, blocks.nbytes, ours, theirs)

    def _norm(self) -> Case:
        hidden = self._config.hidden
        moved, gain, out = 8 * MOST_ROWS * hidden, self._normal(hidden), self._normal(MOST_ROWS, hidden)
        sums, updates = self._sets(moved, MOST_ROWS, hidden), self._sets(moved, MOST_ROWS, hidden)

        def theirs(i: int) -> torch.Tensor:
            return functional.rms_norm(as_torch(sums[i]).add_(as_torch(updates[i])), [hidden], as_torch(gain))

        ours: Work = lambda i: self.kernels.add_norm(sums[i], updates[i], gain, 1e-6, out)  # noqa: E731
        return Case("add and norm", f"{MOST_ROWS} rows", 0, moved, ours, {"torch": theirs})

    def _swiglu(self) -> Case:
        out = self._normal(MOST_ROWS, self._config.intermediate)
        x = self._sets(3 * out.nbytes, MOST_ROWS, 2 * self._config.intermediate)
        theirs: dict[str, Work] = {"torch": lambda i: _torch_swiglu(as_torch(x[i]))}
        return Case("SwiGLU", f"{MOST_ROWS} rows", 0, 3 * out.nbytes, lambda i: self.kernels.swiglu(x[i], out), theirs)

    def _rope(self) -> Case:
        config, batch, size = (
            self._config,
            scattered_batch(self.kernels, 1, MOST_ROWS, MOST_ROWS),
            self._config.head_size,
        )
        moved = 4 * MOST_ROWS * config.products["qkv"][0]
        x, cache = (
            self._sets(moved, MOST_ROWS, config.products["qkv"][0]),
            self._normal(MOST_ROWS // self._block_shape[2], *self._block_shape),
        )
        rotations = self.kernels.backend.upload(np.full((MOST_ROWS, size), 0.5**0.5, np.float32))
        cosine, sine = as_torch(rotations).to(as_torch(cache).dtype)[:, None].chunk(2, -1)

        def theirs(i: int) -> None:
            heads = as_torch(x[i]).view(MOST_ROWS, -1, size)
            low, high = (turning := heads[:, : -config.kv_heads]).chunk(2, -1)
            turning.copy_(torch.cat([low * cosine - high * sine, high * cosine + low * sine], -1))
            as_torch(cache).view(MOST_ROWS, -1, size).copy_(heads[:, config.heads :])

        ours: Work = lambda i: self.kernels.rope_store(x[i], None, 0.0, rotations, batch, cache)  # noqa: E731
        return Case("RoPE and cache write", f"{MOST_ROWS} rows", 0, moved, ours, {"torch": theirs})

    def _sampling(self, temperature: float) -> Case:
        rows, layout, backend = MOST_SEQUENCES, self.kernels.layout, self.kernels.backend
        moved, words = 2 * rows * self._config.vocabulary, np.zeros(layout.words, np.int32)
        options = [draws.pack_draw(draws.noise_key(seed), temperature, 0, 0.9, 0.0, None) for seed in range(rows)]
        layout.pack_draws(words, rows, options, np.arange(rows), np.arange(rows))
        packed, results = layout.draws(backend.upload(words), rows), backend.zeros((rows, draws.RESULT_WORDS), "int32")
        logits = self._sets(moved, rows, self._config.vocabulary)

        def theirs(i: int) -> torch.Tensor:
            if not temperature:
                return as_torch(logits[i]).argmax(-1)
            ordered, tokens = as_torch(logits[i]).sort(descending=True)
            weights = ordered.softmax(-1, torch.float32)
            kept = weights * (weights.cumsum(-1) - weights < 0.9)
            return tokens.gather(-1, (kept / torch.empty_like(kept).exponential_()).argmax(-1, keepdim=True))

        ours: Work = lambda i: self.kernels.sample(logits[i], packed, results)  # noqa: E731
        return Case("top-p 0.9" if temperature else "arg-max", f"{rows} rows", 0, moved, ours, {"torch": theirs})

    def _copy(self) -> Case:
        backend, shape = self.kernels.backend, (self._config.layers, 128, int(np.prod(self._block_shape)) // 2)
        source, target = (self._normal(*shape, 2).view(shape, "int32") for _ in range(2))
        pairs = backend.upload(
            np.stack([np.arange(128), np.random.default_rng(0).permutation(128)], 1).astype(np.int32)
        )
        order = as_torch(pairs)[:, 1].long()
        theirs: dict[str, Work] = {
            "torch": lambda _: torch.index_select(as_torch(source), 1, order, out=as_torch(target))
        }
        copier = BlockCopier(backend)
        ours: Work = lambda _: copier.copy(target, source, pairs)  # noqa: E731
        return Case("block copy", "128 blocks", 0, 2 * source.nbytes, ours, theirs)


def rounds(moved: float) -> int:
    return min(int(COLD_BYTES // moved) + 1, 64)


def run(engine_config: EngineConfig) -> dict[str, Any]:
    dimensions = engine_config.dimensions
    if engine_config.settings.backend != "torch" or dimensions.max_length < LONGEST:
        raise BatonError(f"This benchmark needs --backend torch, and a shape with a context of {LONGEST}.")
    cases = Cases(engine_config)
    backend, ceilings, results = cases.kernels.backend, measure_ceilings(cases.kernels), []

    def seconds(case: Case, work: Work) -> float:
        def each_set() -> None:
            for index in range(launches):
                work(index % rounds(case.bytes))

        # A model's graph holds many kernels, so a short one should not bear the cost of a replay alone.
        launches = rounds(case.bytes) * (1 if case.operations > 1e11 else -(-8 // rounds(case.bytes)))
        return graph_seconds(backend, each_set) / launches

    for case in cases:
        ours, theirs = seconds(case, case.ours), {name: seconds(case, work) for name, work in case.theirs.items()}
        least = max(case.operations / ceilings.operations_per_second, case.bytes / ceilings.bytes_per_second)
        rates = {"operations_per_second": case.operations / ours, "bytes_per_second": case.bytes / ours}
        results.append({"kernel": case.kernel, "size": case.size, "seconds": ours, "torch_seconds": theirs} | rates)
        results[-1]["share_of_limit"] = least / ours
    for shape in {spec.state for spec in engine_config.source.config.cache_specs if spec.state}:
        results += time_recurrence(cases.kernels, shape, ceilings)
    return {
        "shape": engine_config.settings.model,
        "card": backend.card().name,
        "ceilings": vars(ceilings),
        "results": results,
    }


def table(report: dict[str, Any]) -> Table:
    shown = Table("kernel", "size", "µs", "TFLOP/s", "TB/s", "of limit", "torch, µs", box=None)
    shown.title = f"{report['shape']} on {report['card']}; ceilings {Ceilings(**report['ceilings'])}"
    for row in report["results"]:
        theirs = ", ".join(f"{name} {seconds * 1e6:.1f}" for name, seconds in row["torch_seconds"].items())
        rates = f"{row['operations_per_second'] / 1e12:.0f}", f"{row['bytes_per_second'] / 1e12:.2f}"
        shown.add_row(
            row["kernel"], row["size"], f"{row['seconds'] * 1e6:.1f}", *rates, f"{row['share_of_limit']:.0%}", theirs
        )
    return shown


def _torch_swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, -1)
    return functional.silu(gate) * up
