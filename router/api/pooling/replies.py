"""The replies of the pooling routes. Vectors are finished and written one at a time, while the reply is sent."""

import base64
import secrets
import time
from collections.abc import Sequence

from batonserve.models.pooling import Embedder, Pooling
from batonserve.router.api.lazy_json import lazy_documents
from batonserve.router.api.pooling.requests import EmbeddingRequest, RerankRequest
from batonserve.router.text.pooling.results import PooledAnswer, activate, embedding, raw_scores
from batonserve.router.text.request_body import Json


def embeddings_reply(request: EmbeddingRequest, answers: Sequence[PooledAnswer], embedder: Embedder) -> Json:
    def item(index: int, answer: PooledAnswer) -> Json:
        vector = embedding(answer, embedder, request)
        as_base64 = request.encoding_format == "base64"
        values = base64.b64encode(vector.tobytes()).decode() if as_base64 else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": values}

    data = lazy_documents(item(index, answer) for index, answer in enumerate(answers))
    head = {"id": f"embd-{secrets.token_hex(12)}", "object": "list", "created": int(time.time())}
    return head | {"data": data, "usage": _usage(answers)}


def rerank_reply(
    request: RerankRequest, documents: list[str], answers: Sequence[PooledAnswer], pooling: Pooling
) -> Json:
    """The order goes by the scores before a sigmoid, which rounds the high ones alike. Of equals, the first leads."""
    scores = raw_scores(answers, 1, pooling, request)
    order = sorted(range(len(scores)), key=lambda index: -scores[index])

    def item(index: int) -> Json:
        result: Json = {"index": index, "relevance_score": activate(scores[index], pooling, request)}
        return result | {"document": {"text": documents[index]}} if request.return_documents else result

    results = lazy_documents(map(item, order[: request.top_n or None]))
    return {"id": f"rerank-{secrets.token_hex(12)}", "results": results, "usage": _usage(answers)}


def _usage(answers: Sequence[PooledAnswer]) -> Json:
    tokens = sum(answer.record.prompt_length for answer in answers)
    cached = sum(answer.prompt_report.cached_tokens for answer in answers)
    return {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": {"cached_tokens": cached}}
