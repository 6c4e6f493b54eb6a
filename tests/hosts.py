"""Bare hosts with sshd, each in namespaces of its own, on a network that leads nowhere else."""

import os
import secrets
import site
import subprocess
import sys
from pathlib import Path

import psutil
from served import eventually

OPERATOR, HEAD, WORKER = "192.0.2.1", "192.0.2.10", "192.0.2.11"
_MAC = "02:00:00:00:00"  # a host keeps its own over a reboot
_APART = [
    "setpriv",
    "--pdeathsig",
    "KILL",
    "unshare",
    "--net",
    "--pid",
    "--uts",
    "--fork",
    "--kill-child",
    "--mount-proc",
    "bash",
    "-ec",
]
_PATH = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin"
# A host installs Baton itself, but with no index to ask, it borrows the dependencies.
_BORROWING = f"PYTHONPATH={':'.join(site.getsitepackages())} PIP_NO_INDEX=1 PIP_NO_BUILD_ISOLATION=0"


class Hosts:
    def __init__(self, folder):
        self.folder, self.key, self._machines = folder, folder / "key", {}
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key], check=True)
        bridge = f"ip link add hub address {_MAC}:01 type bridge; ip addr add {OPERATOR}/24 dev hub; ip link set hub up"
        self._start(OPERATOR, f"{bridge}; touch up; while sleep 1; do :; done")

    def boot(self, address):
        """Its disk is as it was left."""
        options = f"HostKey={self.key}", f"AuthorizedKeysFile={self.key}.pub", "StrictModes=no", "PidFile=none"
        sshd = "/usr/sbin/sshd -f /dev/null " + " ".join(f"-o {option}" for option in options)
        script = f"""hostname host-{address.rpartition(".")[2]}
        echo {address} $(hostname) localhost > hosts; mount --bind hosts /etc/hosts
        ulimit -Sn 1024  # as a login has
        mkdir -p /run/sshd; {sshd}; touch up; while sleep 1; do :; done"""
        init, hub = self._start(address, script), self._machines[OPERATOR].init
        link, number = f"to-{secrets.token_hex(4)}", address.rpartition(".")[2]
        cable = f"link add {link} netns {hub} type veth peer eth0 address {_MAC}:{number} netns {init}"
        subprocess.run(["ip", *cable.split()], check=True)
        self.run(f"ip link set {link} master hub up")
        self.run(
            f"ip addr add {address}/24 dev eth0; ip link set eth0 up; ip route add default via {OPERATOR}", address
        )

    def start_redis_service(self, address):
        """As Debian's package does on a host with systemd."""
        self.run(
            "cd; redis-server --bind 127.0.0.1 --save '' --logfile /dev/null --pidfile pid --daemonize yes", address
        )
        eventually(lambda: "PONG" in self.run("redis-cli ping", address, check=False))

    def crash(self, address):
        self._machines[address].kill()
        self._machines[address].wait()

    def close(self):
        for address in self._machines:
            self.crash(address)

    def run(self, script, address=OPERATOR, check=True, **options):
        command = ["nsenter", "--all", "--target", self._machines[address].init, "bash", "-ec", script]
        environment = {"PATH": _PATH, "HOME": str(self.folder / "home"), "RAY_USAGE_STATS_ENABLED": "0"}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400, **options)
        assert not (check and result.returncode), result.stdout[-4000:] + result.stderr[-4000:]
        return result.stdout

    def ssh(self, address, command):
        return self.run(f"ssh -i {self.key} -o StrictHostKeyChecking=no -o ConnectTimeout=20 root@{address} {command}")

    def _start(self, address, script):
        home = self.folder / address
        (home / "ray").mkdir(parents=True, exist_ok=True)
        (home / "up").unlink(missing_ok=True)
        (home / "passwd").write_text(
            f"root::0:0::{self.folder}/home:/bin/bash\nsshd:x:100:65534::/run/sshd:/bin/false\n"
        )
        if not (home / ".bashrc").exists():
            (home / ".bashrc").write_text(f"export PATH={_PATH} {_BORROWING}\n")
        private = (
            "mount --bind passwd /etc/passwd; mkdir -p /tmp/ray; mount --bind ray /tmp/ray; mount -t tmpfs run /run"
        )
        private += f"; mkdir -p {self.folder}/home; mount --bind . {self.folder}/home"  # the launcher expects one path
        command = [*_APART, f"{private}; ip link set lo up; {script}"]
        process = self._machines[address] = subprocess.Popen(command, cwd=home, env=os.environ | {"PATH": _PATH})
        eventually(lambda: (home / "up").exists() or process.poll() is not None)
        process.init = str(psutil.Process(process.pid).children()[0].pid)
        return process.init
