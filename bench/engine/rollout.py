"""`baton bench rollout`: the times of an update from tensors, of a sleep and of waking, and what is freed."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import torch
from rich.table import Table

from batonserve.bench.cluster.faults import Victim, victim
from batonserve.bench.engine.throughput import device_name
from batonserve.cluster.cli.client import Client
from batonserve.cluster.distributed.follower import start_engine
from batonserve.cluster.weights.offline import OfflineWeights
from batonserve.cluster.weights.trainer_client import TrainerClient
from batonserve.engine.builder import load_kernels
from batonserve.engine.config import EngineConfig
from batonserve.engine.core import Engine
from batonserve.kernels import cuda_driver
from batonserve.messages import Record
from batonserve.sampling_params import SamplingParams

_PROMPT = list(range(100))
_SAMPLING: dict[str, Any] = {"temperature": 0, "seed": 0, "max_tokens": 8, "logprobs": 0}
Tensors = dict[str, torch.Tensor]
Answer = list[tuple[int, float | None]]
"""Each token with its logprob."""


class _InProcess:
    """What `LLM` does, without its tokenizer."""

    name = "LLM"
    keeps_a_copy = False

    def __init__(self, engine: Engine, ranks: int) -> None:
        self._engine = engine
        weights = OfflineWeights(engine, ranks)
        self.update = weights.update
        self.sleep = weights.sleep
        self.wake_up = partial(weights.wake_up, None)

    def answer(self) -> Answer:
        record = Record(list(_PROMPT), len(_PROMPT), SamplingParams(**_SAMPLING))
        return [(output.token, output.logprob) for output in self._engine.run([self._engine.prepare("0", record)])]


class _InCluster:
    name = "cluster"
    keeps_a_copy = True

    def __init__(self, cluster: Victim) -> None:
        self._client = Client(cluster.client.url, cluster.api_key)
        trainer = TrainerClient(cluster.client.url, cluster.admin_key)
        self.update = trainer.update_weights
        self.sleep = trainer.sleep
        self.wake_up = trainer.wake_up

    def answer(self) -> Answer:
        body = _SAMPLING | {"prompt": _PROMPT, "ignore_eos": True, "return_token_ids": True, "stream": True}
        answer: Answer = []
        for event in self._client.stream("/v1/completions", body):
            (choice,) = event["choices"]
            answer += zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
        return answer


class _Rounds:
    """A trainer's calls, timed. The first round also pins host memory, so it is shown apart.

    The tensors come in the model's order, as from a generator. That is the slower case, since the head is hashed last.
    """

    def __init__(self, engine_config: EngineConfig, rounds: int, tensors: Tensors) -> None:
        self.results: list[dict[str, Any]] = []
        self.share_freed: dict[str, float] = {}
        self.same_bits = True
        self._engine_config = engine_config
        self._rounds = rounds
        self._tensors = tensors
        self._answers: dict[int, Answer] = {}
        """By the round. A cluster's must be the `LLM`'s."""

    def take(self, subject: _InProcess | _InCluster, held: int) -> None:
        """The subject has `held` so many bytes of the card since its start."""
        seconds: defaultdict[str, list[float]] = defaultdict(list)
        freed = []

        def timed(name: str, work: Callable[[], object]) -> None:
            started = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - started)

        for number in range(1 + self._rounds):
            self._train(number)
            timed("update from tensors", partial(subject.update, self._tensors.items()))
            self._compare(number, subject.answer())
        for level in (1, 2):
            for _ in range(1 + self._rounds):
                awake = _memory_used(self._engine_config)
                timed(f"sleep, level {level}", partial(subject.sleep, level))
                freed.append(awake - _memory_used(self._engine_config))
                timed(f"wake from level {level}", subject.wake_up)
                if level == 2 and not subject.keeps_a_copy:
                    subject.update(self._tensors.items())
                self._compare(self._rounds, subject.answer())
        if held:
            self.share_freed[subject.name] = min(freed) / held
        for step, (first, *later) in seconds.items():
            row = {"of": subject.name, "step": step, "first_seconds": first, "seconds": statistics.median(later)}
            self.results.append(row)

    def _train(self, number: int) -> None:
        """Each round has weights of its own, or a cluster would know them by their hash."""
        torch.manual_seed(number)
        for tensor in self._tensors.values():
            tensor.normal_(float(tensor.ndim == 1), 0.02)
        if self._engine_config.gpus:
            torch.cuda.synchronize()

    def _compare(self, number: int, answer: Answer) -> None:
        self.same_bits &= self._answers.setdefault(number, answer) == answer


def run(engine_config: EngineConfig, rounds: int, with_cluster: bool = False) -> dict[str, Any]:
    idle = _memory_used(engine_config)
    with closing(start_engine(engine_config, load_kernels(engine_config))) as engine:
        held = _memory_used(engine_config) - idle
        tensors = _trainer_tensors(engine, engine_config)
        timings = _Rounds(engine_config, rounds, tensors)
        local = _InProcess(engine, engine_config.ranks)
        timings.take(local, held)
        local.sleep(2)
    if with_cluster:
        idle = _memory_used(engine_config)
        with victim(engine_config.settings.model_copy(update={"prefill": 0})) as cluster:
            timings.take(_InCluster(cluster), _memory_used(engine_config) - idle)
    return {
        "shape": engine_config.settings.model,
        "card": device_name(engine_config),
        "weight_bytes": sum(tensor.nbytes for tensor in tensors.values()),
        "share_freed": timings.share_freed,
        "same_bits": timings.same_bits,
        "results": timings.results,
    }


def table(report: dict[str, Any]) -> Table:
    facts = [
        f"{report['weight_bytes'] / 1e9:.2f} GB of tensors",
        "the same bits" if report["same_bits"] else "OTHER BITS",
        *(f"a sleep frees {share:.1%} of the {name}'s GPU memory" for name, share in report["share_freed"].items()),
    ]
    title = f"{report['shape']} on {report['card']}"
    shown = Table("of", "step", "first, s", "later, s", title=title, caption=", ".join(facts))
    for row in report["results"]:
        shown.add_row(row["of"], row["step"], f"{row['first_seconds']:.2f}", f"{row['seconds']:.2f}")
    return shown


def _trainer_tensors(engine: Engine, engine_config: EngineConfig) -> Tensors:
    dtype = getattr(torch, engine_config.dtype)
    shapes = engine.rank.shapes
    return {name: torch.empty(shape, dtype=dtype, device=engine_config.device) for name, shape in shapes.items()}


def _memory_used(engine_config: EngineConfig) -> int:
    """Of the card."""
    free, total = cuda_driver.memory() if engine_config.gpus else (0, 0)
    return total - free
