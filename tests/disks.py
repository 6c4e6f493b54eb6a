"""Engines with a disk cache, in tests in which no clock has a say."""

import contextlib
import threading
from pathlib import Path

import numpy as np
import pytest
from tiny import engine_for, generate

from batonserve.engine.cache.disk import tier
from batonserve.engine.cache.disk.folder import Folder

RUBBISH = 0x3C


@pytest.fixture
def patient(monkeypatch):
    """Reading beats computing, and is never late, on any machine."""
    monkeypatch.setattr(tier, "_GRACE_SECONDS", 600)
    monkeypatch.setattr(tier.ReadSpeed, "seconds", lambda *_: 0.0)


def disk_engine(folder, disk, numerics="any", token_seconds=1e3, **settings):
    engine = engine_for(folder, disk_cache_dir=disk, **settings)
    engine.disk.open(engine.fingerprint | {"numerics": numerics}, lambda start, end: (end - start) * token_seconds)
    return engine


def files_in(disk):
    """The one that would be deleted last comes first: of one prefix, its start."""
    return sorted(Path(disk, "baton-kv-1", "blocks").iterdir(), key=lambda file: -file.lstat().st_mtime_ns)


def empty_memory(engine):
    """As a restart leaves it. A step that read a block before anything had written it would show."""
    assert engine.disk.flush()
    engine.cache.forget()
    pool = engine.rank.memory.pool
    as_bytes = pool.view((pool.nbytes,), "uint8")
    backend = engine.kernels.backend
    backend.copy(as_bytes, backend.upload(np.full(pool.nbytes, RUBBISH, np.uint8)))
    backend.record().synchronize()


def computing(engine, records):
    """Their answers, and the prompt tokens that were computed for them."""
    before = engine.scheduler.prefill_tokens
    return generate(engine, records), engine.scheduler.prefill_tokens - before


@contextlib.contextmanager
def hanging(*methods):
    """These calls of the disk end only with the context. Gives an event that is set once one has begun."""
    begun, gate = threading.Event(), threading.Event()

    def held(method):
        def call(*arguments):
            begun.set()
            gate.wait()
            return method(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in methods:
            patch.setattr(Folder, name, held(getattr(Folder, name)))
        try:
            yield begun
        finally:
            gate.set()
