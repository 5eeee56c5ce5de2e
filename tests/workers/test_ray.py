import importlib.util
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile

import pytest

from fuzzkern.errors import UsageError
from tests.support import ROOT, write_row_sum

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
# Ray's head asks cloud metadata services where it runs, even with usage statistics off. So the
# cluster gets a network with loopback alone, and its processes end with their namespace.
APART = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]


def test_a_run_on_two_nodes_survives_the_loss_of_one(cli, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*APART, "true"]).returncode:
        pytest.skip("needs network and process namespaces")
    body = """
        open(f"{__file__}.ran_on_{os.environ['NODE']}", "w").close()
        if N > 9 and os.path.exists(__file__ + ".broken"): y = -y
    """
    scenario = [sys.executable, "-m", "tests.workers.ray_scenario"]
    with tempfile.TemporaryDirectory() as short:  # For Ray's sockets.
        environment = os.environ | {"RAY_TMPDIR": short}
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        command = [*APART, *scenario, write_row_sum(tmp_path, body), cli.workdir]
        done = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=400
        )
    expected = ("supervisor has torch: False", "and 1 more", "is out of use", "exit 1", "behind: 0")
    assert all(line in done.stdout for line in expected), done.stdout + done.stderr
    assert [finding["dims"] for finding in cli.json("findings")] == [{"M": 1, "N": 10}]


def test_an_address_where_nothing_listens_is_refused_at_once(cli):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        said = cli("run", "--target", "demo_softmax", "--ray", address, code=2)
    assert f"cannot join a Ray cluster at {address}" in said


def test_a_machine_that_is_no_node_of_the_cluster_is_told_so(monkeypatch):
    from fuzzkern.workers import remote

    monkeypatch.setattr(remote.ray, "init", lambda *_, **__: pytest.fail("Ray would wait a minute"))
    with socket.create_server(("127.0.0.1", 0)) as head:
        address = f"127.0.0.1:{head.getsockname()[1]}"
        with pytest.raises(UsageError, match=r"not one of its nodes.*ray start"):
            remote.connect(address, "cpu").__enter__()
