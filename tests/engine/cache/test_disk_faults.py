"""Whatever is wrong with the disk or its files, it costs a recomputation, and holds up no step."""

import contextlib
import errno
import math
import os
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from disks import RUBBISH, computing, disk_engine, empty_memory, files_in, hanging, patient  # noqa: F401
from tiny import alone, config_for, engine_for, essence, generate, prompt, record

from batonserve.engine.cache.disk import folder, store, tier, writer
from batonserve.engine.cache.disk.speed import ReadSpeed
from batonserve.engine.cache.memory import block_bytes
from batonserve.errors import BatonError

B = 16
FILE_BYTES = 32768 + 4096
SMALL = {"block_size": B, "max_model_len": 256, "num_gpu_blocks_override": 24}
REQUEST = record(prompt(5 * B + 1), 3, seed=1)


@pytest.fixture
def written(checkpoints, tmp_path, monkeypatch):
    """An engine that has REQUEST's prefix on its disk alone, and the answers."""
    monkeypatch.setattr(tier, "_GRACE_SECONDS", 600)
    engine = disk_engine(checkpoints.get(), tmp_path, **SMALL)
    answers = generate(engine, [REQUEST])
    empty_memory(engine)
    return engine, answers


def overwrite(file, at, data):
    with file.open("r+b") as opened:
        opened.seek(at)
        opened.write(data)


def replace_with(make):
    return lambda file, other: (file.unlink(), make(file, other))


def set_compute_time(engine, token_seconds):
    engine.disk.open(engine.fingerprint | {"numerics": "any"}, lambda start, end: (end - start) * token_seconds)


def find_files(engine, sequence):
    """It then waits, and has not begun to read them."""
    engine.scheduler.add(sequence)
    while not sequence.allocation.on_disk:
        engine.disk.advance()
        engine.disk.wait()


def is_untouched(engine):
    return (engine.rank.memory.pool.array.view("uint8") == RUBBISH).all()


DAMAGE = {
    "missing": lambda file, other: file.unlink(),
    "empty": lambda file, other: os.truncate(file, 0),
    "truncated": lambda file, other: os.truncate(file, file.stat().st_size - 1),
    "longer": lambda file, other: overwrite(file, file.stat().st_size, b"\0"),
    "torn": lambda file, other: overwrite(file, 8192, bytes(4096)),
    "one bit": lambda file, other: overwrite(file, 999, bytes([file.read_bytes()[999] ^ 1])),
    "another version": lambda file, other: overwrite(file, 8, b"\2"),
    "foreign": lambda file, other: file.write_bytes(b"x" * file.stat().st_size),
    "swapped": lambda file, other: shutil.copyfile(other, file),
    "a link": replace_with(lambda file, other: file.symlink_to(other)),
    "a pipe": replace_with(lambda file, other: os.mkfifo(file)),
}


def test_a_bad_file_is_computed_and_written_again(written, tmp_path):
    engine, answers = written
    files = files_in(tmp_path)
    for name, damage in DAMAGE.items():
        damage(files[2], files[3])
        assert computing(engine, [REQUEST]) == (answers, 3 * B), name
        empty_memory(engine)
        assert computing(engine, [REQUEST]) == (answers, 0), name
        empty_memory(engine)
    assert engine.disk.failures == len(DAMAGE) - 1  # a missing file is a plain miss

    for file in files:
        DAMAGE["torn"](file, None)
    (output, *_) = list(engine.run([engine.prepare("", REQUEST)]))
    assert output.prompt_report.cached_tokens == 0
    empty_memory(engine)
    assert computing(engine, [REQUEST]) == (answers, 0)


@pytest.mark.slow
def test_a_bad_snapshot_or_window_is_computed(checkpoints, tmp_path, patient):  # noqa: F811
    request = record(prompt(3 * B + 9), 2, seed=1)
    for family in ("qwen3.5", "gemma3"):
        engine = disk_engine(checkpoints.mixture(family), tmp_path / family, **SMALL)
        answers = generate(engine, [request])
        empty_memory(engine)
        for file in files_in(tmp_path / family):
            whole = file.read_bytes()
            file.write_bytes(whole[:-1])
            assert generate(engine, [request]) == answers
            empty_memory(engine)
            file.write_bytes(whole)
        assert engine.disk.failures >= 4


def test_files_and_the_folder_may_be_deleted_at_any_time(written, tmp_path):
    engine, answers = written
    find_files(engine, engine.prepare("", REQUEST))
    shutil.rmtree(tmp_path)
    assert [output.token for output in engine.run([])] == [token for token, *_ in answers[0]]
    empty_memory(engine)
    assert computing(engine, [REQUEST]) == (answers, 0)


def test_a_block_that_is_evicted_before_its_copy_ends_is_not_written(checkpoints, tmp_path, patient):  # noqa: F811
    engine = disk_engine(checkpoints.get(), tmp_path, **SMALL | {"num_gpu_blocks_override": 16})
    with hanging("touch") as begun:
        answers = generate(engine, [REQUEST])
        begun.wait()
        generate(engine, [record(prompt(255), 1)])
    empty_memory(engine)
    assert computing(engine, [REQUEST]) == (answers, 5 * B) and len(files_in(tmp_path)) >= 15


@pytest.mark.parametrize(
    ("family", "seed"),
    [
        pytest.param(family, seed, marks=[pytest.mark.slow] * (seed > 0 or family == "gemma3"))
        for family in ("qwen3.5", "gemma3")
        for seed in range(3)
    ],
)
def test_a_crowd_with_cancellations_and_damage_keeps_its_bits(checkpoints, tmp_path, patient, family, seed):  # noqa: F811
    model, random = checkpoints.mixture(family), np.random.default_rng(seed)
    sizes = {"block_size": B, "max_model_len": 128, "max_num_batched_tokens": 32}
    engine_config = config_for(model, **sizes)
    blocks = 2 * engine_config.context_blocks // engine_config.dimensions.cache_groups
    swap_space = blocks * block_bytes(engine_config) / 2**30 * (seed != 1)
    engine = disk_engine(
        model, tmp_path, pipelined=True, num_gpu_blocks_override=blocks, swap_space=swap_space, **sizes
    )
    requests = [record(prompt(70, index % 2)[: 20 + 10 * index] + prompt(9, index), 20, index) for index in range(6)]
    expected = alone(engine_for(model, **sizes), requests)
    for _ in range(4):
        chosen = random.integers(len(requests), size=8)
        sequences = [engine.prepare(str(place), requests[index]) for place, index in enumerate(chosen)]
        answers = [[] for _ in sequences]
        for output in engine.run(sequences):
            answers[int(output.attempt)].append(essence(output))
            if random.random() < 0.01:
                engine.scheduler.remove(sequences[random.integers(4)])
            if random.random() < 0.03 and (files := list(tmp_path.glob("*/blocks/*"))):
                with contextlib.suppress(FileNotFoundError):
                    os.truncate(random.choice(files), 100)
        assert [expected[index][: len(answer)] for index, answer in zip(chosen, answers, strict=True)] == answers
        assert all(len(answer) == 20 for answer in answers[4:])
        assert not (engine.cache.pool.held or engine.cache.swap_pool.held or engine.disk.searching)
    assert engine.disk.restored_tokens


# A disk that is slow, or hangs


def test_the_engines_thread_never_touches_the_disk(written, monkeypatch):
    engine, answers = written
    threads, opened = set(), store.open_folder

    def open_folder(*given, **options):
        threads.add(threading.current_thread().name)
        return opened(*given, **options)

    monkeypatch.setattr(store, "open_folder", open_folder)
    assert generate(engine, [REQUEST, record(prompt(40), 2)])[:1] == answers and engine.disk.flush()
    assert threads == {"disk-search", "disk-read", "disk-write"}


@pytest.mark.parametrize("call", ["has", "read"])
def test_others_go_on_while_a_request_waits_for_the_disk_and_it_may_be_cancelled(written, call):
    engine, answers = written
    kept, cancelled = engine.prepare("kept", REQUEST), engine.prepare("cancelled", REQUEST)
    with hanging(call) as begun:
        for sequence in (cancelled, kept):
            engine.scheduler.add(sequence)
        while not begun.is_set():
            engine.step()
        outputs = engine.run([engine.prepare("other", record(prompt(5), 30))])
        assert {next(outputs).attempt for _ in range(30)} == {"other"}
        engine.scheduler.remove(cancelled)
    assert [output.token for output in outputs] == [token for token, *_ in answers[0]]
    assert kept.stats.cached_tokens == 5 * B and not engine.cache.pool.held


@pytest.mark.parametrize("call", ["has", "read"])
def test_a_hung_disk_is_given_up_and_then_passed_over(written, monkeypatch, caplog, call):
    engine, answers = written
    set_compute_time(engine, 1e-9)
    sequence = engine.prepare("", REQUEST)
    with hanging(call):
        if call == "read":
            find_files(engine, sequence)
        monkeypatch.setattr(tier, "_GRACE_SECONDS", 0.05)
        outputs = engine.run([] if call == "read" else [sequence])
        assert list(map(essence, outputs)) == answers[0]
        monkeypatch.setattr(tier, "_GRACE_SECONDS", 600)  # so that another try would never end
        empty_memory(engine)
        assert computing(engine, [REQUEST]) == (answers, 5 * B)
        empty_memory(engine)
    for _ in range(engine.rank.disk.readers):  # until the reads have ended
        engine.rank.disk._read_buffers.get()
    assert is_untouched(engine) and not engine.disk.restored_tokens and "The disk cache in" in caplog.text


def test_a_hung_write_holds_no_block_and_no_exit(checkpoints, tmp_path, monkeypatch, patient):  # noqa: F811
    monkeypatch.setattr(writer, "_STILL_SECONDS", 0.01)
    engine = disk_engine(checkpoints.get(), tmp_path, **SMALL)
    with hanging("write") as begun:
        for seed in range(6):
            generate(engine, [record(prompt(250, seed), 1)])
        begun.wait()
        assert not engine.disk.flush() and len(engine.disk.writer._pending) <= 2 * 24
    program = "import time, batonserve.engine.cache.disk.threads as t; t.DaemonThreads(1, '').submit(time.sleep, 1e6)"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_it_is_read_only_while_that_is_faster_than_computing(written):
    engine, answers = written
    assert computing(engine, [REQUEST]) == (answers, 0)  # which measures it
    for token_seconds, computed in ((1e-12, 5 * B), (1e3, 0)):
        set_compute_time(engine, token_seconds)
        empty_memory(engine)
        assert computing(engine, [REQUEST]) == (answers, computed)
    assert not engine.disk.failures


def test_a_disk_that_was_too_slow_is_timed_again_with_no_request_waiting(written):
    engine, answers = written
    speed = engine.disk.speed
    speed.gave_up(0, 0.0, now=time.monotonic() - 60)
    with hanging("has") as begun:
        engine.scheduler.add(engine.prepare("", REQUEST))
        engine.disk.advance()
        begun.wait()
        assert list(map(essence, engine.run([]))) == answers[0]
        empty_memory(engine)
    while speed.seconds(1) == math.inf:
        time.sleep(0.01)
    assert is_untouched(engine) and computing(engine, [REQUEST]) == (answers, 0)


def test_the_speed_follows_the_last_reads():
    speed = ReadSpeed(threads=4)
    assert speed.seconds(100) == 0
    speed.measured(blocks=8, seconds=2, now=0)
    assert [speed.seconds(blocks) for blocks in (1, 4, 40)] == [1, 1, 10]
    speed.measured(blocks=4, seconds=3, now=1)
    assert speed.seconds(4) == 2
    speed.gave_up(blocks=0, seconds=1, now=2)
    assert speed.seconds(1) == math.inf and [speed.is_stale(now) for now in (11, 12)] == [False, True]
    speed.measured(blocks=4, seconds=5, now=12)
    assert speed.seconds(4) == 5


# Its size


def used_bytes(disk):
    return sum(-(-file.stat().st_size // 4096) * 4096 for file in disk.glob("baton-kv-1/*/*"))


def test_the_limit_keeps_the_starts_of_the_prefixes_that_were_used_last(checkpoints, tmp_path, patient):  # noqa: F811
    def start(files):
        return disk_engine(checkpoints.get(), tmp_path, disk_cache_gib=files * FILE_BYTES / 2**30, **SMALL)

    def computed(engine, seed, blocks=4):
        _, tokens = computing(engine, [record(prompt(4 * B + 1, seed)[: blocks * B + 1], 1)])
        empty_memory(engine)
        return tokens // B

    one, other = start(10), start(10)
    assert [computed(one, 0), computed(other, 1), computed(one, 0), computed(other, 2)] == [4, 4, 0, 4]
    assert used_bytes(tmp_path) <= 10 * FILE_BYTES
    assert [computed(one, 1, blocks=1), computed(one, 2), computed(other, 0)] == [0, 0, 0]
    assert computed(one, 1) >= 2

    (tmp_path / "baton-kv-1" / "partial" / "left by a killed worker").write_bytes(bytes(5 * FILE_BYTES))
    assert computed(start(5), 3) == 4 and used_bytes(tmp_path) <= 5 * FILE_BYTES


_WRITER = """
import os, sys, time
from pathlib import Path
from batonserve.engine.cache.disk import folder, quota

path, limit = Path(sys.argv[1]), int(sys.argv[2])
own = quota.Quota(limit)
with folder.open_folder(path, create=True) as opened:
    for _ in range(150):
        partial = own.reserve(opened, 8192)
        with quota._locked(opened):
            files = {entry.inode() for part in ("partial", "blocks") for entry in os.scandir(path / part)}
        assert len(files) * 8192 <= limit
        try:
            opened.write(partial, os.urandom(32), memoryview(bytes(8192 - folder.HEADER_BYTES)), time.time_ns())
        except FileNotFoundError:  # the others have gone through the whole limit meanwhile
            pass
"""


@pytest.mark.slow
def test_the_limit_holds_at_every_moment_among_processes(tmp_path):
    command = [sys.executable, "-c", _WRITER, tmp_path / "baton-kv-1", str(40 * 8192)]
    assert [process.wait() for process in [subprocess.Popen(command) for _ in range(3)]] == [0] * 3
    assert 30 * 8192 <= used_bytes(tmp_path) <= 40 * 8192


def test_on_a_full_disk_new_prefixes_replace_old_ones(written, tmp_path, monkeypatch, caplog):
    engine, answers = written
    room, writev = [7], os.writev

    def write_if_room(file, buffers):
        if len(files_in(tmp_path)) >= room[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return writev(file, buffers)

    monkeypatch.setattr(os, "writev", write_if_room)
    later = record(prompt(4 * B + 1), 1)
    for blocks in range(1, 5):  # one at a time, so that no writer takes the room that another has made
        generate(engine, [record(later.tokens[: blocks * B + 1], 1)])
        assert engine.disk.flush()
    empty_memory(engine)
    assert computing(engine, [later])[1] == 0 and "No space left" in caplog.text
    room[0] = 0
    assert generate(engine, [REQUEST]) == answers and engine.disk.flush()
    assert engine.disk.failures and not list(tmp_path.glob("*/partial/*"))


# Its privacy, and its settings


def test_only_its_user_can_read_it_and_no_name_is_a_key(checkpoints, tmp_path, patient):  # noqa: F811
    before = os.umask(0)
    try:
        engine = disk_engine(checkpoints.get(), tmp_path / "new", **SMALL)
        generate(engine, [REQUEST])
        assert engine.disk.flush()
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o700, 0o600}
    keys = engine.cache.reusable_keys(engine.prepare("", REQUEST))  # of which the registry has a part
    stored = b"".join(bytes.fromhex(file.name) + file.read_bytes() for file in files_in(tmp_path / "new"))
    assert len(keys) == 5 and not any(key[:8] in stored for key in keys)


def test_a_folder_that_others_could_use_is_refused_at_the_start_and_passed_over_later(written, checkpoints, tmp_path):
    engine, answers = written
    own = tmp_path / "baton-kv-1"

    def check(complaint):
        with pytest.raises(BatonError, match=f"--disk-cache-dir .* cannot be used: .*{complaint}"):
            config_for(checkpoints.get(), disk_cache_dir=tmp_path)
        assert computing(engine, [REQUEST]) == (answers, 5 * B)
        empty_memory(engine)

    own.chmod(0o750)
    check("open to other users")
    own.chmod(0o700)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: own.stat().st_uid + 1)
        check("belongs to another user")
    own.symlink_to(own.rename(tmp_path / "elsewhere"))
    check("is a link or a file")
    assert engine.disk.writer.bytes_written == 5 * 32768


@pytest.mark.slow  # it needs root
def test_another_users_file_is_not_read(written, tmp_path):
    engine, answers = written
    os.chown(files_in(tmp_path)[0], 65534, -1)
    assert computing(engine, [REQUEST]) == (answers, 5 * B)


def test_a_disk_that_hangs_keeps_no_worker_from_starting(checkpoints, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(folder, "_START_SECONDS", 0.01)
    with hanging("__init__"):
        disk_engine(checkpoints.get(), tmp_path, **SMALL)
    assert "has not answered" in caplog.text


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"disk_cache_dir": None, "disk_cache_gib": 1}, "needs --disk-cache-dir"),
        ({"enable_prefix_caching": False}, "a tier of the prefix cache"),
        ({"disk_cache_gib": 0}, "greater than 0"),
        ({"disk_cache_gib": 1e-6}, "one file takes"),
        ({"disk_cache_dir": __file__}, "cannot be used"),
    ],
)
def test_settings_that_make_no_sense(checkpoints, tmp_path, settings, complaint):
    with pytest.raises(BatonError, match=complaint):
        disk_engine(checkpoints.get(), settings.pop("disk_cache_dir", tmp_path), **settings)
