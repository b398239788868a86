"""Exits while one of gloo's threads still has Python to run, as happens by chance after any last collective."""

import threading
import time

import torch
from torch import distributed

from mhc_transformers import install_patches


def late(_):
    if threading.current_thread() is not threading.main_thread():
        started.set()
        time.sleep(0.1)
        print("finished", flush=True)


install_patches()
distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
started = threading.Event()
while not started.wait(0.01):  # a collective that is already done calls back on this thread
    distributed.all_reduce(torch.ones(10**6), async_op=True).get_future().then(late)
