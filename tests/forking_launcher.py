"""Run torchrun or `accelerate launch`, with workers that are forked after the libraries' ten seconds of imports."""

import os
import runpy
import signal
import sys
from importlib import import_module

import evaluate  # noqa: F401
import peft  # noqa: F401
import torch.distributed.run
from transformers import Trainer  # noqa: F401


def run_worker(args, rank):
    count = str(args.nproc_per_node)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=count, LOCAL_WORLD_SIZE=count)
    os.environ.update(MASTER_ADDR=args.master_addr, MASTER_PORT=str(args.master_port))
    sys.argv = [args.training_script, *args.training_script_args]
    (runpy.run_module if args.module else runpy.run_path)(args.training_script, run_name="__main__")
    sys.exit()


def fork_workers(args):
    """The first failure ends the other workers."""
    workers = {os.fork() or run_worker(args, rank) for rank in range(int(args.nproc_per_node))}
    while workers:
        worker, status = os.wait()
        workers.discard(worker)
        if status:
            for worker in workers:
                os.kill(worker, signal.SIGKILL)
            sys.exit(1)


torch.distributed.run.run = fork_workers
sys.argv = sys.argv[1:]
import_module(sys.argv[0]).main()
