"""Baton as a user gets it: installed, away from the checkout, on a host that has a network."""

import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from served import BATON, ENVIRONMENT

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]


def install(folder, source):
    """Gives the command of a copy that was installed from a "wheel" or from "git"."""
    clone, environment = folder / "clone", folder / "venv"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    target = f"git+file://{clone}"
    if source == "wheel":  # built from the sdist, which so is checked too
        subprocess.run([sys.executable, "-m", "build", "-n", "--outdir", folder / "dist", clone], check=True)
        (target,) = (folder / "dist").glob("*.whl")
    venv.create(environment)
    python = environment / "bin/python"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", target], check=True)
    shutil.rmtree(clone)
    # The dependencies are borrowed. A folder in a .pth file has its own .pth files ignored, the checkout's too.
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return environment / "bin/baton"


def in_a_network_of_its_own(script, *arguments):
    """There is a default route, which leads nowhere."""
    script = f"""set -e
    ip link add near type veth peer name far
    for link in lo near far; do ip link set $link up; done
    ip addr add 192.0.2.2/24 dev near
    ip route add default via 192.0.2.1
    {script}
    kill -TERM -1; wait  # only this namespace's processes"""
    command = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-c", script, "bash"]
    result = subprocess.run([*command, *arguments], env=ENVIRONMENT, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


ASK = """
until curl -sf 127.0.0.1:8000/health; do kill -0 $!; sleep 1; done
curl -sf $ADDRESS:8000/v1/completions -d '{"prompt": "a prompt that is long enough to be split", "stream": true}'
"""


def test_nothing_connects_or_listens_beyond_loopback(checkpoints, tmp_path):
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", trace, "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-s0"]
    script = f'ADDRESS=127.0.0.1; "$@" &\n{ASK}\nsleep 15; ss -Hltun'
    output = in_a_network_of_its_own(script, *strace, *BATON, "serve", checkpoints.get(), "--device", "cpu")
    assert "[DONE]" in output
    bound = re.findall(r"^(?:tcp|udp) +\S+ +\d+ +\d+ +(\S+):\d+", output, re.MULTILINE)
    reached = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text())
    assert bound and reached
    assert {address.strip("[]") for address in bound + reached} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def package_files(command):
    (package,) = command.parents[1].glob("lib/*/site-packages/batonserve")
    return {path.relative_to(package): path.read_bytes() for path in package.rglob("*.*") if path.suffix != ".pyc"}


def test_an_installed_copy_serves_other_hosts_when_told_to(checkpoints, tmp_path):
    from_git, from_wheel = (install(tmp_path / source, source) for source in ("git", "wheel"))
    assert package_files(from_git) == package_files(from_wheel)
    script = f'unset PYTHONPATH; cd /; ADDRESS=192.0.2.2; "$@" &\n{ASK}'
    for ingresses in "1", "2":  # served directly, and through HAProxy
        flags = "--device", "cpu", "--host", "0.0.0.0", "--ingress", ingresses, "--prefill", "0"
        assert "[DONE]" in in_a_network_of_its_own(script, from_wheel, "serve", checkpoints.get(), *flags)
    assert any(path.suffix == ".nbi" for path in package_files(from_wheel))
