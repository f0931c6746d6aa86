"""One of two processes under torchrun: records twice, and the second time rank 1 is killed."""

import os
import signal
import sys
import time
from pathlib import Path

import models

import mechsteer as ms
from mechsteer.runtime.runner import Runner
from mechsteer.traces import logger

root, rank, read = Path(sys.argv[1]), os.environ["RANK"], Runner.read


def logged(self, rows, *arguments):
    log = root / f"{name}-{rank}.log"
    if name == "killed" and log.exists():
        while not list((root / name).glob("shard-*")):
            time.sleep(0.01)
        if rank == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        signal.pause()  # until torchrun ends this rank too
    with log.open("a") as file:
        file.writelines(f"{self.encoder.text_of(row)}\n" for row in rows)
    while len(list(root.glob(f"{name}-*.log"))) < 2:  # so that neither finishes before the other starts
        time.sleep(0.01)
    return read(self, rows, *arguments)


Runner.read, logger._SHARD_PROMPTS = logged, 4
recorder = ms.ActivationLogger(models.build().model)
for name in ("whole", "killed"):
    (root / name).mkdir(exist_ok=True)
    recorder.record(ms.load_prompts(root / "prompts.txt"), to=root / name)
