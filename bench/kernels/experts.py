"""`baton bench experts`: the expert layer beside one built on torch's `grouped_mm`, and whole decode steps."""

import functools
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from rich.table import Table
from torch.nn import functional

from batonserve.bench.kernels.inputs import scattered_batch
from batonserve.bench.kernels.limits import Ceilings, expert_size, graph_seconds, key_costs, sizes_but_experts
from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError
from batonserve.kernels.batch import LayerCache
from batonserve.kernels.experts import Groups
from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor, nbytes
from batonserve.kernels.torch_backend import as_torch
from batonserve.models.decoder import Decoder
from batonserve.models.layers.experts import ExpertLayer, Mixture
from batonserve.models.loading.weights import DummyWeights
from batonserve.models.shard import Ranks, Shard
from batonserve.models.traits import Experts

ROWS, SEQUENCES, CONTEXT = (1, 64, 4096), (1, 64), 1024
_LAYERS = 4
"""They take turns, so that no expert is still in L2."""


def torch_layer(experts: Experts, layer: ExpertLayer, x: torch.Tensor) -> torch.Tensor:
    """Sort the slots by expert, run two grouped products, and sum. Shared experts are slots here too."""
    rows, slots = len(x), experts.top_k + experts.shared
    logits = functional.linear(x, as_torch(layer.router.data)[: experts.count])
    shares, chosen = logits.softmax(-1, torch.float32).topk(experts.top_k)
    shares = shares if experts.floor is None else shares / shares.sum(-1, keepdim=True)
    everyone = torch.arange(experts.count + experts.shared, device=x.device)
    if experts.shared:
        chosen = torch.cat([chosen, everyone[experts.count :].expand(rows, -1)], 1)
        shares = functional.pad(shares, (0, experts.shared), value=1.0)
    ordered, order = chosen.flatten().sort()
    ends = torch.searchsorted(ordered, everyone, right=True, out_int32=True)
    gate, up = functional.grouped_mm(x[order // slots], as_torch(layer.gate_up.data).mT, offs=ends).chunk(2, -1)
    results = functional.grouped_mm(functional.silu(gate) * up, as_torch(layer.down.data).mT, offs=ends)
    unsorted = torch.empty_like(results).index_copy_(0, order, results).view(rows, slots, -1)
    return torch.bmm(shares.to(x.dtype)[:, None], unsorted)[:, 0]


def time_layers(engine_config: EngineConfig, kernels: Kernels, sizes: Sequence[int]) -> list[dict[str, Any]]:
    config, backend, experts = engine_config.source.config, kernels.backend, _experts(engine_config)
    mixture, weights = Mixture(experts, config.hidden, kernels, Ranks(kernels, Shard())), DummyWeights(kernels, 0)
    layers = [mixture.read(weights, f"layer{index}") for index in range(_LAYERS)]

    def ours(x: Tensor, out: Tensor) -> None:
        for layer in layers:
            mixture(layer, x, None, out)

    def theirs(x: Tensor, out: Tensor) -> None:
        for layer in layers:
            torch_layer(experts, layer, as_torch(x))

    results = []
    for rows in sizes:
        x, out = (kernels.normal((rows, config.hidden), key, 1.0) for key in range(2))
        times = [graph_seconds(backend, functools.partial(work, x, out)) / _LAYERS for work in (ours, theirs)]
        theirs_out = torch_layer(experts, layers[-1], as_torch(x)).float()
        differences = (as_torch(out).float() - theirs_out).norm(dim=1) / theirs_out.norm(dim=1)
        # torch rounds the router's logits, and so chooses other experts for a few rows.
        results.append({"rows": rows, "seconds": times[0], "torch_seconds": times[1]})
        results[-1]["median_difference"] = differences.median().item()
    return results


def time_steps(
    engine_config: EngineConfig, kernels: Kernels, sizes: Sequence[int], context: int
) -> list[dict[str, Any]]:
    """The bytes are the weights but for the experts that no row chose, and the KV."""
    config, backend = engine_config.source.config, kernels.backend
    model, blocks = (
        Decoder(config, kernels, DummyWeights(kernels, 0)),
        max(sizes) * context // engine_config.dimensions.block_size,
    )
    cache = [LayerCache(kernels.normal((blocks, *engine_config.block_shape), key, 1.0)) for key in range(config.layers)]

    def measure(sequences: int) -> dict[str, Any]:
        batch, picked = (
            scattered_batch(kernels, sequences, context, 1),
            backend.upload(np.arange(sequences, dtype=np.int32)),
        )
        route = kernels.route
        used = []

        def step() -> None:
            model.trunk(batch, batch.words, cache)
            model.head(picked)

        def counting(*arguments: Any) -> None:
            route(*arguments)
            groups: Groups = arguments[-1]
            used.append(int(np.count_nonzero(backend.download(groups.counts))))

        with mock.patch.object(kernels, "route", counting):
            step()
        values = sum(sizes_but_experts(config)) + sum(used) * expert_size(config)
        values += sequences * sum(
            min(context, cost.window or context) * cost.cached_values for cost in key_costs(config)
        )
        row = {
            "sequences": sequences,
            "experts_read": sum(used) / len(used),
            "bytes": nbytes((values,), engine_config.dtype),
        }
        return row | {"seconds": graph_seconds(backend, step)}

    return list(map(measure, sizes))


def run(engine_config: EngineConfig, kernels: Kernels, ceilings: Ceilings) -> dict[str, Any]:
    layers = time_layers(engine_config, kernels, ROWS)
    kernels.backend.memory_in_use()  # which hands those layers' memory back
    steps = time_steps(engine_config, kernels, SEQUENCES, CONTEXT)
    for row in steps:
        row["share_of_limit"] = row["bytes"] / ceilings.bytes_per_second / row["seconds"]
    card = kernels.backend.card().name
    return {
        "shape": engine_config.settings.model,
        "card": card,
        "ceilings": vars(ceilings),
        "layers": layers,
        "steps": steps,
    }


def table(report: dict[str, Any]) -> Table:
    shown = Table("case", "µs", "against", box=None)
    shown.title = f"{report['shape']} on {report['card']}; ceilings {Ceilings(**report['ceilings'])}"
    for row in report["layers"]:
        against = (
            f"{row['torch_seconds'] / row['seconds']:.2f}× grouped_mm, differing by {row['median_difference']:.1%}"
        )
        shown.add_row(f"layer, {row['rows']} rows", f"{row['seconds'] * 1e6:.1f}", against)
    for row in report["steps"]:
        against = f"{row['share_of_limit']:.0%} of the limit, reading {row['experts_read']:.1f} experts a layer"
        shown.add_row(f"step, {row['sequences']} × {CONTEXT}", f"{row['seconds'] * 1e6:.1f}", against)
    return shown


def _experts(engine_config: EngineConfig) -> Experts:
    if not engine_config.source.config.experts:
        raise BatonError("This benchmark needs a mixture-of-experts --shape, such as qwen3-30b-a3b.")
    return engine_config.source.config.experts
