"""Encodes images between the engine's steps, a slice at a time, and keeps their features by file and cache salt."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from batonserve.engine.cache.keys import salted_key
from batonserve.engine.sequence import Sequence, State
from batonserve.errors import BatonError
from batonserve.messages import Image
from batonserve.models.vision.interface import Encoder

_DECODED_AHEAD = 2
"""Pixels are large, so only the first few images in the queue have theirs."""


@dataclass
class _Job:
    file: bytes
    waiters: set[Sequence] = field(default_factory=set)
    pixels: Future[np.ndarray] | None = None
    work: Generator[None, None, np.ndarray] | None = None


class EncoderCache:
    def __init__(self, encoder: Encoder, token: int, decode: Callable[[bytes], Future[np.ndarray]], room: int) -> None:
        self.encoded = 0
        self._encoder, self._token, self._decode, self._room = encoder, token, decode, room
        self._cache: OrderedDict[bytes, np.ndarray] = OrderedDict()  # the least recently used first
        self._cached_bytes = 0
        self._held: dict[Sequence, dict[bytes, np.ndarray | BaseException]] = {}  # whatever the cache does
        self._jobs: dict[bytes, _Job] = {}

    def forget(self) -> None:
        self._cache.clear()
        self._cached_bytes = 0

    def reach(self, sequence: Sequence) -> int:
        """Where the first image that lacks features begins. An image whose KV exists already needs none."""
        for image in sequence.images:
            if image.stop > sequence.computed and not self._hold(sequence, image):
                return image.start
        return sequence.limit

    def rows(self, sequence: Sequence, start: int, stop: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each image in a chunk: where in the chunk its tokens are, and their features."""
        found = []
        for image in sequence.images:
            if image.start < stop and start < image.stop:
                places = self._places(sequence, image, stop)
                first, features = np.searchsorted(places, start), self._held[sequence][_key(sequence, image)]
                assert isinstance(features, np.ndarray), "the chunk is within reach"
                found.append((places[first:] - start, features[first : len(places)]))
        return found

    def advance(self) -> bool:
        """Do a slice of the oldest work that is still wanted. True if there was any."""
        self._held = {s: held for s, held in self._held.items() if s.state is State.RUNNING and _has_images_left(s)}
        self._jobs = {key: job for key, job in self._jobs.items() if any(s.state is State.RUNNING for s in job.waiters)}
        for job in itertools.islice(self._jobs.values(), _DECODED_AHEAD):
            job.pixels = job.pixels or self._decode(job.file)
        for key, job in itertools.islice(self._jobs.items(), 1):
            if not (job.pixels and job.pixels.done()):
                break
            if error := job.pixels.exception():
                self._finish(key, error)
                return True
            job.work = job.work or self._encoder.encode(job.pixels.result())
            try:
                next(job.work)
            except StopIteration as end:
                self.encoded += 1
                self._keep(key, end.value)
                self._finish(key, end.value)
            return True
        return False

    def _hold(self, sequence: Sequence, image: Image) -> bool:
        held = self._held.setdefault(sequence, {})
        key = _key(sequence, image)
        if key not in held:
            if key not in self._cache:
                self._jobs.setdefault(key, _Job(image.file)).waiters.add(sequence)
                return False
            self._cache.move_to_end(key)
            held[key] = self._cache[key]
        if isinstance(features := held[key], BaseException):
            raise BatonError(f"an image cannot be read: {features}")
        if len(self._places(sequence, image, image.stop)) > len(features):
            raise BatonError(f"an image has more tokens than its {len(features)} features")
        return True

    def _places(self, sequence: Sequence, image: Image, stop: int) -> np.ndarray:
        span = np.array(sequence.tokens[image.start : min(image.stop, stop)])
        return image.start + np.flatnonzero(span == self._token)

    def _finish(self, key: bytes, result: np.ndarray | BaseException) -> None:
        for sequence in self._jobs.pop(key).waiters:
            self._held.setdefault(sequence, {})[key] = result

    def _keep(self, key: bytes, features: np.ndarray) -> None:
        self._cache[key] = features
        self._cached_bytes += features.nbytes
        while self._cached_bytes > self._room:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes


def _key(sequence: Sequence, image: Image) -> bytes:
    """With one cache for all, the time to the first token would tell that another API key has sent this file."""
    return salted_key(image.digest, sequence.cache_salt)


def _has_images_left(sequence: Sequence) -> bool:
    return sequence.computed < sequence.images[-1].stop
