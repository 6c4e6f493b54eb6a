"""What a large checkpoint needs: a rank reads its own part, a host hashes once, and memory does not grow."""

import io
import json
import logging
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from codes import publish
from in_process_cluster import tensor_parallel_engine
from served import ENVIRONMENT
from tiny import alone, config_for, engine_for, prompt, record, rewritten

from batonserve import BatonError
from batonserve.engine.builder import open_model
from batonserve.models.decoder import Decoder
from batonserve.models.loading import checkpoint_weights, progress
from batonserve.models.loading import digest as digests
from batonserve.models.loading.checkpoint import open_checkpoint
from batonserve.models.loading.quantized.rounding import quantize
from batonserve.models.shard import Ranks

UP = "model.layers.1.mlp.up_proj.weight"


def load_rank(folder, rank, **settings):
    engine_config = config_for(folder, tensor_parallel_size=2, **settings).for_rank("decode", rank)
    model = open_model(engine_config)
    ranks = Ranks(model.kernels, engine_config.shard, engine_config.owners)
    Decoder(engine_config.source.config, model.kernels, model.weights.weights, ranks)
    return model.weights.digest


def with_nan_in_the_last_row(source, folder, name=UP):
    arrays = open_checkpoint(source)
    arrays[name][-1] = 0x7F if arrays[name].dtype == np.uint8 else np.nan
    return rewritten(source, folder, arrays)


def resident_kib(folder):
    mappings = re.findall(r"^\S+-\S+ .* (\S+)\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.M)
    sizes = [int(size) for path, size in mappings if path.startswith(str(folder))]
    assert sizes
    return sum(sizes)


@pytest.mark.parametrize("case", ["plain", "rounded while loading", "stored in FP8", "whole experts"])
def test_a_rank_does_not_read_another_ranks_rows(checkpoints, tmp_path, case):
    source, name, settings = checkpoints.get(), UP, {}
    if case == "rounded while loading":
        settings = {"quantization": "block_wise_fp8"}
    elif case == "stored in FP8":
        source, _ = publish(source, tmp_path, {"quant_method": "fp8"})
    elif case == "whole experts":
        source, name = checkpoints.mixture(), UP.replace("mlp", "mlp.experts.3")
        settings = {"enable_expert_parallel": True}
    folder = with_nan_in_the_last_row(source, tmp_path / "model", name)
    assert load_rank(folder, 0, **settings) != load_rank(source, 0, **settings)
    with pytest.raises(BatonError, match=f"{name} has a NaN"):
        load_rank(folder, 1, **settings)


def test_the_first_rank_says_what_a_later_one_refused(checkpoints, tmp_path):
    folder = with_nan_in_the_last_row(checkpoints.get(), tmp_path / "model")
    with pytest.raises(BatonError, match=f"Rank 1: {UP} has a NaN"), tensor_parallel_engine(folder):
        pass


def test_a_rank_rounds_its_rows_to_the_codes_of_the_whole_matrix(checkpoints):
    """Rows of FP8 share their scales, in bands that a rank's rows need not fill."""
    weights = open_model(config_for(checkpoints.get(intermediate_size=400), quantization="fp8")).weights.weights
    rows = np.r_[390:400, 399, 100:110]
    found = weights._packed({UP: (400, 96)}, rows)
    expected = quantize(weights._values(UP, (400, 96)), found.scheme)[rows]
    assert np.array_equal(found.codes, expected.codes) and np.array_equal(found.scales, expected.scales)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bands_change_no_weight_and_no_hash(checkpoints, monkeypatch, dtype):
    whole = engine_for(checkpoints.get(), dtype=dtype)
    monkeypatch.setattr(checkpoint_weights, "_BAND", 1000)
    monkeypatch.setattr(checkpoint_weights, "_CONVERTED_PIECE", 70)
    monkeypatch.setattr(digests, "_BAND_BYTES", 1000)
    banded = engine_for(checkpoints.get(), dtype=dtype)
    assert banded.fingerprint == whole.fingerprint
    assert alone(banded, [record(prompt(9), 2)]) == alone(whole, [record(prompt(9), 2)])


@pytest.mark.parametrize("config", [None, {"quant_method": "gptq", "bits": 4, "group_size": 32}], ids=["plain", "gptq"])
def test_no_page_of_the_files_stays_in_memory(checkpoints, tmp_path, config):
    source = checkpoints.get()
    folder = publish(source, tmp_path, config)[0] if config else shutil.copytree(source, tmp_path / "model")
    engine = engine_for(folder)
    assert engine.fingerprint["weights"] and resident_kib(folder) == 0


def test_the_hash_of_a_stored_checkpoint_is_what_it_always_was():
    fingerprint = engine_for(Path(__file__).with_name("checkpoints") / "version-1-wint2").fingerprint
    assert fingerprint["weights"] == "396a48819d9d6ebe8c6060127cacd5688f74f9d27d57984725151492a0532032"
    stored = {"bits": 0, "format": "wint2", "group": 0, "method": "baton", "zero_offset": 0}
    assert fingerprint["quantized"] == json.dumps(stored)


class TestRememberedHashes:
    @pytest.fixture(autouse=True)
    def hashed(self, monkeypatch, tmp_path):
        """The tensors that have been hashed. Even small and new files are remembered."""

        def counting(array, advance):
            hashed.append(array)
            return hash_tensor(array, advance)

        hashed, hash_tensor = [], digests._hash_tensor
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setattr(digests, "_hash_tensor", counting)
        monkeypatch.setattr(digests, "_LEAST_REMEMBERED_BYTES", 1)
        monkeypatch.setattr(digests, "_SETTLED_NS", -(10**9))
        return hashed

    @pytest.fixture
    def folder(self, checkpoints, tmp_path):
        return shutil.copytree(checkpoints.get(), tmp_path / "model")

    def test_of_several_at_once_one_hashes(self, folder, hashed):
        with ThreadPoolExecutor() as pool:
            found = set(pool.map(digests.remembered_digest, [open_checkpoint(folder) for _ in range(4)]))
        assert len(hashed) == len(open_checkpoint(folder))
        assert found == {load_rank(folder, 1)} and len(hashed) == len(open_checkpoint(folder))
        assert found == {digests.digest(open_checkpoint(folder))}

    def test_a_write_is_noticed_even_if_the_files_keep_their_sizes_and_times(self, checkpoints, folder):
        before = digests.remembered_digest(open_checkpoint(folder))
        for file in checkpoints.get(seed=1).glob("*.safetensors"):
            shutil.copyfile(file, folder / file.name)
            shutil.copystat(checkpoints.get() / file.name, folder / file.name)
        arrays = open_checkpoint(folder)
        assert digests.remembered_digest(arrays) == digests.digest(arrays) != before

    def test_other_views_of_the_same_files_have_their_own(self, folder):
        arrays = open_checkpoint(folder)
        up = arrays[UP]
        for view in (up, up.T, up[:8], up[8:16], up + 1, up + 2):
            assert digests.remembered_digest(arrays | {UP: view}) == digests.digest(arrays | {UP: view})

    @pytest.mark.parametrize("obstacle", ["new files", "no cache", "a cut entry"])
    def test_in_doubt_it_hashes_again(self, folder, hashed, monkeypatch, tmp_path, obstacle):
        if obstacle == "new files":
            monkeypatch.setattr(digests, "_SETTLED_NS", 10**15)
        elif obstacle == "no cache":
            (tmp_path / "cache").write_text("not a folder")
        arrays = open_checkpoint(folder)
        first = digests.remembered_digest(arrays)
        if obstacle == "a cut entry":
            (entry,) = tmp_path.glob("cache/baton/*/*")
            entry.write_text(first[:9])
        assert digests.remembered_digest(arrays) == first and len(hashed) == 2 * len(arrays)


@pytest.mark.parametrize("on_terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_else_a_few_lines(checkpoints, monkeypatch, caplog, on_terminal):
    class Stream(io.StringIO):
        def isatty(self):
            return on_terminal

    folder = checkpoints.mixture()
    monkeypatch.setattr(progress, "_LEAST_BYTES", 1)
    monkeypatch.setattr(sys, "stderr", stream := Stream())
    with caplog.at_level(logging.INFO, progress.__name__):
        engine_for(folder)
    for label in ("Hashing weights", "Loading weights"):
        lines = [line for line in caplog.messages if line.startswith(label)]
        assert (label in stream.getvalue()) == on_terminal
        assert not lines if on_terminal else 3 <= len(lines) <= 5 and "100%" in lines[-1]


@pytest.mark.slow
def test_peak_memory_is_a_small_part_of_the_checkpoint():
    command = [sys.executable, Path(__file__).with_name("measure_loading.py"), "fp8", "4"]
    first, later = map(json.loads, subprocess.check_output(command, env=ENVIRONMENT).splitlines())
    assert first["digest"] == later["digest"]
    assert max(first["peak_rss_rise_mb"], later["peak_rss_rise_mb"]) < later["checkpoint_mb"] / 4
