import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mechsteer as ms

TESTS = Path(__file__).parents[1]
TEXTS = [f"Question {n}{' please' * (n % 5)}" for n in range(40)]


@pytest.fixture(autouse=True)
def one_thread():
    """OpenMP's threads do not survive a fork, and sums must round alike in every process."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def test_two_processes_give_what_one_gives_and_a_rerun_redoes_no_stored_work(tiny, tmp_path, computed):
    (tmp_path / "prompts.txt").write_text("\n".join(TEXTS))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = [
            "--master-addr=127.0.0.1",
            "--local-addr=127.0.0.1",
            f"--master-port={free.getsockname()[1]}",
        ]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    environment = os.environ | {"PYTHONPATH": str(TESTS), "OMP_NUM_THREADS": "1"}
    command = [*torchrun, TESTS / "traces" / "worker.py", tmp_path]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            assert "SIGKILL" in launcher.communicate(timeout=240)[1]
        finally:
            launcher.terminate()  # which torchrun passes on to its workers
    shares = [(tmp_path / f"whole-{rank}.log").read_text().splitlines() for rank in (0, 1)]
    assert all(shares)
    assert sorted(shares[0] + shares[1]) == sorted(TEXTS)

    with pytest.warns(UserWarning, match="incomplete"):
        kept = ms.load_traces(tmp_path / "killed").prompts.texts
    logger = ms.ActivationLogger(tiny)
    logger.record(TEXTS, to=tmp_path / "killed")
    assert kept
    assert sorted(computed + kept) == sorted(TEXTS)
    alone = logger.record(TEXTS)
    for name in ("whole", "killed"):
        torch.testing.assert_close(list(ms.load_traces(tmp_path / name)), list(alone), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_kills_at_random_moments_lose_nothing(tiny, tmp_path):
    kill_and_rerun = runpy.run_path(str(TESTS.parent / "scripts" / "kill_test.py"))["kill_and_rerun"]
    list(kill_and_rerun(ms.ActivationLogger(tiny, layers=1), ms.PromptSet(TEXTS), tmp_path, n_kills=5))
