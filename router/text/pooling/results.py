"""Makes embeddings and scores of what workers have pooled. Sums are exact, so every host gives the same bits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from batonserve.messages import PromptReport, Record
from batonserve.models.pooling import Embedder, Pooling, Reranker
from batonserve.pooling_params import PoolingOptions

_LEAST_NORM = 1e-12
"""torch's, so that a vector of zeros stays one."""


@dataclass(eq=False)
class PooledAnswer:
    record: Record
    prompt_report: PromptReport = field(default_factory=lambda: PromptReport(0, []))
    """A worker's, once it has answered."""
    length: int = 0
    """Its generated tokens, as for other answers."""

    @property
    def values(self) -> np.ndarray:
        return np.frombuffer(self.prompt_report.pooled, "<f4")


def embedding(answer: PooledAnswer, embedder: Embedder, options: PoolingOptions) -> np.ndarray:
    """It is cut before it is normalised, so a short one has length 1 too."""
    vector = answer.values[: options.dimensions or embedder.dimensions]
    normalize = embedder.normalize if options.use_activation is None else options.use_activation
    return _unit(vector).astype("<f4") if normalize else vector


def raw_scores(answers: Sequence[PooledAnswer], queries: int, pooling: Pooling, options: PoolingOptions) -> list[float]:
    """Of the records of `PoolingPreprocessor.pairs`: a reranker's logits, or an embedding model's cosines."""
    if isinstance(pooling, Reranker):
        return [float(answer.values[0]) for answer in answers]
    width = options.dimensions or pooling.dimensions
    query_vectors = [_unit(answer.values[:width]) for answer in answers[:queries]]
    scores = []
    for index, answer in enumerate(answers[queries:]):
        cosine = _dot(query_vectors[index % queries], _unit(answer.values[:width]))
        scores.append(float(np.float32(cosine)))
    return scores


def activate(score: float, pooling: Pooling, options: PoolingOptions) -> float:
    if not isinstance(pooling, Reranker):
        return score
    if not (pooling.sigmoid if options.use_activation is None else options.use_activation):
        return score
    odds = math.exp(-abs(score))  # which cannot overflow
    return float(np.float32((1 if score > 0 else odds) / (1 + odds)))


def _unit(vector: np.ndarray) -> np.ndarray:
    wide = vector.astype(np.float64)
    return wide / max(math.sqrt(_dot(wide, wide)), _LEAST_NORM)


def _dot(one: np.ndarray, other: np.ndarray) -> float:
    return math.fsum((one * other).tolist())
