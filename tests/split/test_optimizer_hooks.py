import collections
import sys
import threading

import torch
from torch import nn

import flatparam as fp


def test_another_thread_may_split_while_an_optimizer_steps():
    optimizer, kept, steps = torch.optim.SGD(nn.Linear(1, 1).parameters()), collections.deque(maxlen=99), 0

    def split_many():
        for _ in range(400):
            kept.append(model := nn.Linear(2, 2))
            fp.split(model, fp.select("weight")[0])

    interval, thread = sys.getswitchinterval(), threading.Thread(target=split_many)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        while thread.is_alive():
            optimizer.step()
            steps += 1
    finally:
        sys.setswitchinterval(interval)
        thread.join()
    assert steps > 1
    assert len(kept) == 99
