"""A line for each answer, in Mooncake's trace format with more fields, so that it can be replayed and planned for.

It has no text and no token. Its `hash_ids` are keyed with the cluster's secret, so that they betray no prompt.
"""

import hmac
import logging
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec

from batonserve.engine.cache.keys import extend_keys, salted_key
from batonserve.errors import BatonError
from batonserve.router.observability.latency import Timeline
from batonserve.router.registry.prefix_index import PREFIX_TOKENS

VERSION = 1
_log = logging.getLogger(__name__)


class RequestLog:
    def __init__(self, path: str, secret: bytes) -> None:
        """Several ingresses may share a file, since each line is one write at its end."""
        try:
            self._file = os.open(os.path.expanduser(path), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError as error:
            raise BatonError(f"Cannot write the request log: {error}") from None
        self._root = hmac.digest(secret, b"baton-request-log 1", "sha256")
        self._failing = False
        self._writer = ThreadPoolExecutor(1, "request-log")

    def __call__(self, timeline: Timeline) -> Future[None]:
        """Long prompts take a while to hash, and a disk may stall, so lines are written on a thread."""
        return self._writer.submit(self._write, timeline)

    def _write(self, timeline: Timeline) -> None:
        record, keys = timeline.answer.record, list[bytes]()
        root = salted_key(self._root, record.params.cache_salt, record.adapter)
        extend_keys(keys, root, record.tokens, record.prompt_length, PREFIX_TOKENS, record.images)
        line = {
            "version": VERSION,
            "timestamp": round(1e3 * (time.time() - time.monotonic() + timeline.began)),
            "input_length": record.prompt_length,
            "output_length": max(timeline.answer.length, 1),
            "hash_ids": [int.from_bytes(key[:6]) for key in keys],
            "cached_tokens": timeline.answer.prompt_report.cached_tokens,
            "first_token_ms": timeline.first and round(1e3 * (timeline.first - timeline.began), 1),
            "longest_gap_ms": round(1e3 * timeline.longest_gap, 1),
            "attempts": len(timeline.attempts),
            "outcome": timeline.outcome,
        }
        try:
            os.write(self._file, msgspec.json.encode(line) + b"\n")
            self._failing = False
        except OSError as error:  # a full disk must not cost an answer
            if not self._failing:
                _log.warning("Cannot write the request log: %s", error)
            self._failing = True
