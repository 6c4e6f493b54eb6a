"""The subcommands of `baton bench`. Each imports what it needs, so that none needs what another does."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from batonserve.cluster.cli.flags import AsJson, with_settings
from batonserve.errors import BatonError
from batonserve.settings import EngineSettings, make_settings

app = typer.Typer(no_args_is_help=True, help="Measure Baton, or any OpenAI-compatible server.")
Shape = Annotated[str, typer.Option(help="A built-in shape, or a model whose config gives one.")]
_WORKLOADS = "single, batch16, decode, prefill, chat, a multiple such as 10xchat, or REQUESTSxIN/OUT."
_FAULTS = (
    "kill-, freeze- or drain- with prefill or decode; restart- or freeze-redis; kill- with ingress, proxy or head. "
    "NAME:N gives one a weight. Default: all."
)
_CHAOS_SETTINGS = "prefill", "decode", "ingress", "kv_transport", "kv_max_rate", "worker_timeout_seconds", "audit_share"
_TIERS_SETTINGS = (
    *("load_format", "hf_overrides", "dtype", "quantization", "kv_cache_dtype", "device", "backend", "cpu_threads"),
    *("block_size", "max_num_batched_tokens", "enforce_eager", "tensor_parallel_size"),
)
_TRANSPORTS = "cuda-ipc, shm, rdma, tcp or tcp-plain; nixl or mooncake, if installed. Default: the device's, and TCP."


@app.command()
@with_settings(name for name in EngineSettings.model_fields if name not in ("model", "served_model_name"))
def engine(
    given: dict[str, Any],
    shape: Shape = "qwen3-8b",
    workload: Annotated[list[str] | None, typer.Option(help=f"{_WORKLOADS} Default: the first five.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Azure's conversation trace (CSV), for 'chat'.")] = None,
    top_p: Annotated[float | None, typer.Option(min=1e-6, max=1, help="Sample instead of taking the arg-max.")] = None,
    transformers: Annotated[bool, typer.Option("--transformers", help="Also time its generate.")] = False,
    vllm: Annotated[bool, typer.Option("--vllm", help="Also time an installed vLLM, with its defaults.")] = False,
    vllm_batch_invariant: Annotated[
        bool, typer.Option("--vllm-batch-invariant", help="Also time it with VLLM_BATCH_INVARIANT=1.")
    ] = False,
    vllm_python: Annotated[str | None, typer.Option(help="The Python that has vLLM. Default: this one.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time one engine, on dummy weights unless --load-format is auto. --enable-lora adds random adapters."""
    from batonserve.bench.engine import throughput
    from batonserve.bench.engine.beside_vllm import Vllm
    from batonserve.bench.workloads import synthetic

    modes = [False] * vllm + [True] * vllm_batch_invariant
    if vllm_python and not modes:
        raise BatonError("--vllm-python needs --vllm or --vllm-batch-invariant.")
    peers = [Vllm(vllm_python or sys.executable, batch_invariant) for batch_invariant in modes]
    chosen = synthetic.choose(workload, trace)
    show(throughput.run(_engine_config(shape, given), chosen, top_p, transformers, peers), throughput.table, as_json)


@app.command()
@with_settings(name for name in EngineSettings.model_fields if name not in ("model", "served_model_name"))
def profile(
    given: dict[str, Any], output: Annotated[Path, typer.Argument(help="The file to write.")], shape: Shape = "qwen3-8b"
) -> None:
    """Fit what a step costs on this device, for `baton plan --profile`."""
    from batonserve.bench.simulator import profile

    profile.write_profile(profile.measure(_engine_config(shape, given)), output)
    print(f"Stored in {output}")


@app.command()
@with_settings(["dtype", "device", "backend", "checkpoint_layout", "cpu_threads"])
def quality(
    given: dict[str, Any],
    model: Annotated[str, typer.Argument(help="A hub name or a folder, unquantised.")],
    variants: Annotated[list[str], typer.Argument(help="Formats, kv-fp8, kv-int8, or quantised checkpoints of it.")],
    text: Annotated[Path, typer.Option(help="UTF-8 text to score.")],
    tokens: Annotated[int, typer.Option(min=128, max=2**16, help="How much of it.")] = 4096,
    as_json: AsJson = False,
) -> None:
    """Compare quantised forms of a model with it: perplexity, KL divergence, size and speed."""
    from batonserve.bench.engine import quality

    show(quality.run(given | {"model": model}, text, tokens, variants), quality.table, as_json)


@app.command()
@with_settings(name for name in EngineSettings.model_fields if name not in ("model", "served_model_name"))
def speculation(
    given: dict[str, Any],
    model: Annotated[str, typer.Argument(help="A hub name or a folder. With dummy weights, also a shape.")],
    prompt: Annotated[
        list[Path] | None, typer.Option(help="A file with a user's message. Default: two of ours.")
    ] = None,
    temperature: Annotated[float, typer.Option(min=0, max=2)] = 0,
    max_tokens: Annotated[int, typer.Option(min=2)] = 200,
    copies: Annotated[int, typer.Option(min=1, max=4096, help="Send each prompt so many times at once.")] = 1,
    rounds: Annotated[int, typer.Option(min=2, help="More of them narrow the gain's standard error.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Time answers with and without --speculative-config, and a verification beside a plain step."""
    from batonserve.bench.engine import speculation
    from batonserve.sampling_params import SamplingParams

    params = SamplingParams(temperature=temperature, max_tokens=max_tokens, seed=0)
    engine_config = _engine_config(model, {"load_format": "auto"} | given)
    show(speculation.run(engine_config, prompt or [], params, copies, rounds), speculation.table, as_json)


@app.command()
@with_settings(_TIERS_SETTINGS)
def tiers(
    given: dict[str, Any],
    shape: Shape = "qwen3-8b",
    tokens: Annotated[int, typer.Option(min=1, help="Of the prefix, in whole blocks.")] = 32768,
    disk_cache_dir: Annotated[
        Path | None, typer.Option(help="A folder on the disk to time. Default: the temporary one.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, max=100, help="The median of so many is shown.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Time the first token after a prefix from the pool, the swap space and the disk, and fail if a bit changes."""
    from batonserve.bench.engine import tiers

    report = tiers.run({"load_format": "dummy"} | given | {"model": shape}, tokens, rounds, disk_cache_dir)
    show(report, tiers.table, as_json)
    raise typer.Exit(not tiers.passed(report))


@app.command()
@with_settings(["dtype", "quantization", "device", "cpu_threads", "gpu_memory_utilization", "max_model_len"])
def rollout(
    given: dict[str, Any],
    shape: Shape = "qwen3-8b",
    rounds: Annotated[int, typer.Option(min=1, max=100, help="The median of so many is shown.")] = 3,
    cluster: Annotated[bool, typer.Option("--cluster", help="Then the same for a cluster of one worker.")] = False,
    as_json: AsJson = False,
) -> None:
    """Time an update from a trainer's tensors, a sleep and waking, and fail if a bit changes."""
    from batonserve.bench.engine import rollout

    beside_a_trainer = {"enable_sleep_mode": True, "gpu_memory_utilization": 0.7}
    report = rollout.run(_engine_config(shape, beside_a_trainer | given), rounds, cluster)
    show(report, rollout.table, as_json)
    raise typer.Exit(not report["same_bits"])


@app.command()
@with_settings(["dtype", "block_size"])
def kernels(given: dict[str, Any], shape: Shape = "qwen3-8b", as_json: AsJson = False) -> None:
    """Time each GPU kernel beside torch's best and the card's limit."""
    from batonserve.bench.kernels import suite

    show(suite.run(_engine_config(shape, given | {"max_num_batched_tokens": suite.MOST_ROWS})), suite.table, as_json)


@app.command()
def experts(shape: Shape = "qwen3-30b-a3b", as_json: AsJson = False) -> None:
    """Time the expert layer beside torch's grouped_mm, and a decode step beside the card's limit."""
    from batonserve.bench.kernels import experts, inputs, limits

    engine_config = _engine_config(
        shape, {"max_num_batched_tokens": max(experts.ROWS), "max_model_len": experts.CONTEXT}
    )
    kernels = inputs.gpu_kernels(engine_config)
    show(experts.run(engine_config, kernels, limits.measure_ceilings(kernels)), experts.table, as_json)


@app.command()
def sparse(shape: Shape = "deepseek-v3.2", as_json: AsJson = False) -> None:
    """Time steps of a few layers with sparse attention, at 4,096 and 131,072 tokens of context."""
    from batonserve.bench.kernels import inputs, sparse

    engine_config = _engine_config(
        shape, {"max_num_batched_tokens": sparse.CHUNK, "max_model_len": sparse.CONTEXTS[-1]}
    )
    show(sparse.run(engine_config, inputs.gpu_kernels(engine_config)), sparse.table, as_json)


@app.command()
@with_settings(["dtype", "backend", "quantization"])
def tune(given: dict[str, Any], shape: Shape = "qwen3-8b") -> None:
    """Find the fastest tiles for a model's matrix products on this card, and store them for later starts."""
    from batonserve.bench.kernels import tune

    engine_config = _engine_config(shape, given | {"max_num_batched_tokens": tune.ROWS[-1]})
    print(f"Stored in {tune.run(engine_config, print)}")


@app.command()
@with_settings(["device", "backend"])
def transfer(
    given: dict[str, Any],
    transport: Annotated[list[str] | None, typer.Option(help=_TRANSPORTS)] = None,
    layers: Annotated[int, typer.Option(min=1, max=256)] = 32,
    blocks: Annotated[int, typer.Option(min=1, max=2**16, help="Blocks to move, in each layer.")] = 256,
    block_kib: Annotated[int, typer.Option(min=1, max=2**14)] = 64,
    as_json: AsJson = False,
) -> None:
    """Time reads of scattered blocks from another process, beside a plain copy."""
    from batonserve.bench.cluster import transfer

    settings = make_settings(**{"model": "none"} | given)
    show(transfer.run(transport, settings.device, settings.backend, layers, blocks, block_kib), transfer.table, as_json)


@app.command()
def placement(
    redis: Annotated[str | None, typer.Option(help="A URL. Default: a private redis-server.")] = None,
    workers: Annotated[int, typer.Option(min=1, max=10**4)] = 1000,
    prompts: Annotated[int, typer.Option(min=1, max=1000, help="Prompts that each worker has cached.")] = 32,
    prompt_tokens: Annotated[int, typer.Option(min=1, max=2**17)] = 2048,
    as_json: AsJson = False,
) -> None:
    """Time the placement of a request among many registered workers, with its look-up and claim in Redis."""
    from batonserve.bench.cluster import placement

    show(placement.run(redis, workers, prompts, prompt_tokens), placement.table, as_json)


@app.command()
@with_settings([*(name for name in EngineSettings.model_fields if name != "model"), *_CHAOS_SETTINGS])
def chaos(
    given: dict[str, Any],
    shape: Shape = "toy",
    workload: Annotated[str, typer.Option(help="The distinct requests, as REQUESTSxIN/OUT.")] = "63x200/200",
    requests: Annotated[int, typer.Option(min=1, help="Send at least this many.")] = 2000,
    concurrency: Annotated[int, typer.Option(min=1, max=4096, help="Clients.")] = 16,
    faults: Annotated[int, typer.Option(min=1, max=10**5, help="How many to inflict.")] = 56,
    fault: Annotated[list[str] | None, typer.Option(help=_FAULTS)] = None,
    haproxy: Annotated[
        bool, typer.Option("--haproxy", help="In place of Serve's proxy. It listens on 0.0.0.0.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Start a cluster, upset it under load, and fail if a request does, a token changes or a block leaks."""
    from batonserve.bench.cluster import chaos
    from batonserve.bench.workloads import synthetic

    settings = make_settings(**{"model": shape, "load_format": "dummy", "decode": 2, "ingress": 2} | given)
    (chosen,) = synthetic.choose([workload], None)
    report = chaos.run(
        settings, chosen, requests, concurrency, fault, faults, haproxy, lambda line: print(line, file=sys.stderr)
    )
    show(report, chaos.table, as_json)
    raise typer.Exit(not chaos.passed(report))


@app.command()
def ingress(
    case: Annotated[list[str] | None, typer.Option(help="Part of a case's name. Default: all.")] = None,
    memory_cap: Annotated[int, typer.Option(min=64, help="MiB by which the ingress may grow.")] = 2048,
    as_json: AsJson = False,
) -> None:
    """Send the costliest requests to a cluster of its own, and watch the ingress's stalls and memory."""
    from batonserve.bench.cluster import ingress

    show(ingress.run(case, memory_cap, lambda line: print(line, file=sys.stderr)), ingress.table, as_json)


@app.command()
def dialects(
    tokens: Annotated[int, typer.Option(min=16, help="Of each stream.")] = 2000,
    rounds: Annotated[int, typer.Option(min=1)] = 7,
    as_json: AsJson = False,
) -> None:
    """Stream through each chat API of a cluster of its own, and time the ingress's CPU for a chunk."""
    from batonserve.bench.cluster import dialects

    show(dialects.run(tokens, rounds), dialects.table, as_json)


@app.command()
def serve(
    url: Annotated[str, typer.Option(help="The server's address.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, typer.Option(help="Default: the first that the server lists.")] = None,
    api_key: Annotated[str | None, typer.Option(help="Sent as a bearer token.")] = None,
    workload: Annotated[str | None, typer.Option(help=f"{_WORKLOADS} Default: replay --trace.")] = None,
    trace: Annotated[Path | None, typer.Option(help="An Azure (CSV) or Mooncake (JSON lines) trace.")] = None,
    requests: Annotated[int | None, typer.Option(min=1, help="Send only this many.")] = None,
    speed: Annotated[float, typer.Option(min=1e-3, help="Replay the trace this many times as fast.")] = 1.0,
    rate: Annotated[float | None, typer.Option(min=1e-3, help="Open loop: Poisson arrivals, per second.")] = None,
    concurrency: Annotated[int | None, typer.Option(min=1, help="Closed loop: this many clients.")] = None,
    turns: Annotated[int, typer.Option(min=1, max=1000, help="Make each request a conversation of so many.")] = 1,
    vocabulary: Annotated[int, typer.Option(min=0, help="Prompts are ids below this. 0 sends words.")] = 10000,
    json_schema: Annotated[Path | None, typer.Option(help="Hold every answer to this JSON schema.")] = None,
    first_token_ms: Annotated[float, typer.Option(min=0, help="The objective for goodput.")] = 500,
    gap_ms: Annotated[float, typer.Option(min=0, help="The objective for a request's longest gap.")] = 50,
    server_pid: Annotated[int | None, typer.Option(min=1, help="Report this process tree's CPU time.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Write a picture, such as latency.png.")] = None,
    as_json: AsJson = False,
) -> None:
    """Stream a trace or a synthetic load from an OpenAI-compatible server, and report latency and goodput."""
    from batonserve.bench.cluster import load, serve
    from batonserve.bench.workloads import synthetic, traces
    from batonserve.models.config_json import read_json

    if rate and concurrency:
        raise BatonError("Give --rate for an open loop or --concurrency for a closed one, not both.")
    if turns > 1 and not concurrency:
        raise BatonError("--turns needs --concurrency.")
    if workload:
        arrivals = [arrival for each in synthetic.choose([workload], trace) for arrival in each.arrivals][:requests]
    elif trace:
        arrivals = traces.read_trace(trace, requests, timed=not (rate or concurrency))
    else:
        raise BatonError("Give --workload, or a --trace to replay.")
    target = load.Target(url, model, api_key, read_json(json_schema) if json_schema else None)
    objective = serve.Objective(first_token_ms, gap_ms)
    paced = serve.converse(arrivals, turns) if turns > 1 else serve.pace(arrivals, rate, speed)
    timings, cpu = serve.run(target, paced, concurrency, vocabulary, server_pid)
    show(serve.summarise(timings, objective, cpu), serve.table, as_json)
    if plot:
        serve.plot(timings, objective, plot)


def _engine_config(shape: str, given: dict[str, Any]) -> Any:
    from batonserve.engine.config import make_engine_config

    return make_engine_config(make_settings(**{"load_format": "dummy"} | given | {"model": shape}))


def show(report: dict[str, Any], table: Callable[[dict[str, Any]], Table], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        console = Console(markup=False, highlight=False)
        console.width = max(console.width, 120)
        console.print(table(report))
