"""The files that outlast a cluster's processes."""

import faulthandler
import logging
import subprocess
import sys

from served import ENVIRONMENT

from batonserve.cluster import log_files
from batonserve.cluster.log_files import LogFile

CRASH = """
import ctypes, logging, sys
from batonserve.cluster.log_files import LogFile
logging.root.addHandler(LogFile(sys.argv[1], "decode"))
logging.warning("Last words")
ctypes.string_at(0)
"""


def test_a_crash_leaves_its_lines_and_its_stack_in_a_private_file(tmp_path):
    subprocess.run([sys.executable, "-c", CRASH, tmp_path / "logs"], env=ENVIRONMENT, check=False, cwd=tmp_path)
    (path,) = (tmp_path / "logs").iterdir()
    assert "Z WARNING Last words\n" in path.read_text() and "Segmentation fault" in path.read_text()
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_the_folder_stays_bounded_but_keeps_running_processes_and_other_files(tmp_path, monkeypatch):
    monkeypatch.setattr(faulthandler, "enable", lambda _: None)
    monkeypatch.setattr(log_files, "KEPT_FILES", 2)
    monkeypatch.setattr(log_files, "FILE_BYTES", 200)
    running = LogFile(str(tmp_path), "serve")
    names = [*(f"2099010{day}T000000Z-decode-1.log" for day in range(1, 5)), "0-notes.log"]
    for name in names:
        (tmp_path / name).touch()
    newest = LogFile(str(tmp_path), "ingress")
    for _ in range(50):
        newest.handle(logging.makeLogRecord({"msg": "A line"}))
    ours = [running.baseFilename, newest.baseFilename, f"{newest.baseFilename}.1"]
    assert set(map(str, tmp_path.iterdir())) == {*ours, *(str(tmp_path / name) for name in names[2:])}
    assert max(path.stat().st_size for path in tmp_path.iterdir()) <= 200
    running.close()
    newest.close()
