"""Measures `baton batch` for docs/batch.md, with a random model of two layers whose tokens are bytes.

BATON_TEST_BACKEND=torch PYTHONPATH=src:tests python tests/cluster/batch/measure_batch.py memory|prefixes
"""

import contextlib
import json
import random
import re
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from tiny import Checkpoints

FLAGS = "--device", "cpu", "--cpu-threads", "1", "--max-num-seqs", "32", "--num-gpu-blocks-override", "1024"


def text(rng, length):
    return "".join(rng.choices(string.ascii_lowercase + " ", k=length))


def write_input(path, lines, documents, document_length):
    """Each line asks about one of the documents, at random."""
    rng = random.Random(0)
    texts = [text(rng, document_length) for _ in range(documents)]
    with path.open("w") as file:
        for number in range(lines):
            messages = [{"role": "system", "content": rng.choice(texts)}, {"role": "user", "content": text(rng, 8)}]
            body = {"messages": messages, "max_tokens": 2}
            line = {"custom_id": f"line-{number}", "method": "POST", "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=file)


def peak_mib(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def run(model, source, *flags):
    """Gives its last line, and the peak memory of the command and of its worker."""
    output = source.with_suffix(".out")
    command = [sys.executable, "-m", "batonserve", "batch", model, source, output, *FLAGS, *flags]
    peaks = {}
    with tempfile.TemporaryFile("w+") as log, psutil.Popen(command, stderr=log) as batch:
        while batch.poll() is None:
            with contextlib.suppress(OSError, TypeError, psutil.Error):  # it has just ended
                peaks["command"] = peak_mib(batch)
                for child in batch.children():
                    peaks["worker"] = peak_mib(child)
            time.sleep(0.05)
        log.seek(0)
        said = log.read()
    if batch.returncode:
        raise subprocess.SubprocessError(said)
    output.unlink()
    return said.splitlines()[-1], {name: round(mib, 1) for name, mib in peaks.items()}


def main(what, folder):
    model = Checkpoints(folder).chatty()
    source = folder / "in.jsonl"
    if what == "memory":
        for lines in 10_000, 100_000:
            write_input(source, lines, 100, 160)
            print(f"{lines} lines of {source.stat().st_size / 1e6:.0f} MB, in MiB:", run(model, source)[1], flush=True)
    else:
        write_input(source, 1000, 100, 600)
        for flag in "--no-reorder", "--reorder":
            print(flag, run(model, source, flag)[0], flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
