import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

# A network that has only loopback, and a process tree of its own, so that nothing of Ray's outlives the test.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]


@pytest.mark.parametrize("scenario", ["local", "losses", "errors"])
def test_on_a_real_cluster(scenario, tmp_path):
    if not shutil.which("unshare"):
        pytest.skip("network namespaces need Linux")
    command = [*ISOLATED, sys.executable, Path(__file__).with_name("batch_cluster.py"), scenario]
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets lie here, and the path of one has 107 bytes at most
        settings = {"HOME": short, "RAY_TMPDIR": short, "RAY_USAGE_STATS_ENABLED": "0"}
        settings["RAY_worker_niceness"] = "0"  # or the other tests of a busy machine starve the actors
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, timeout=900)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-6000:]
