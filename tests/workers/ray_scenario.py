"""Fuzzes on a two-node Ray cluster, and kills a node mid-run. Started by test_ray.py."""

import contextlib
import fcntl
import os
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import psutil

ADDRESS = "127.0.0.1:6379"
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def start_node(name, *options):
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1"]
    command += ["--disable-usage-stats", "--node-ip-address=127.0.0.1", *options]
    command += ["--num-gpus=0", "--object-store-memory=80000000"]
    environment = os.environ | {"NODE": name}
    node = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
    assert any("Ray runtime started" in line for line in node.stdout)
    return psutil.Process(node.pid)


def main(harness, workdir):
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    start_node("head", "--head", "--port=6379", "--include-dashboard=false")
    second = start_node("second", f"--address={ADDRESS}")
    command = [sys.executable, "-m", "fuzzkern", "run", "--target", harness, "--ray", ADDRESS]
    command += ["--workdir", workdir, "--max-findings", "1", "--seconds", "300"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        while run.poll() is None and len(list(Path(harness).parent.glob("*.ran_on_*"))) < 2:
            time.sleep(0.2)
        print("supervisor has torch:", "libtorch" in Path(f"/proc/{run.pid}/maps").read_text())
        for process in (*second.children(recursive=True), second):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for line in run.stdout:
            print(line, end="")
            if "is out of use" in line:
                Path(f"{harness}.broken").touch()
    print("exit", run.returncode)
    time.sleep(2)
    commands = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
    print("left behind:", sum("fuzzkern.workers" in " ".join(command) for command in commands))


if __name__ == "__main__":
    main(*sys.argv[1:])
