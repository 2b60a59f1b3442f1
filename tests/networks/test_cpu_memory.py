import numpy as np
import torch

from napari_cmdnet.networks.cpu_memory import Arena, empty


def test_live_tensors_never_share_memory_and_dead_ones_give_theirs_back():
    random, arena, live = np.random.default_rng(0), Arena(1 << 16), {}
    with arena.in_use():
        for step in range(300):
            shape = (1, int(random.integers(1, 9)), int(random.integers(1, 20)), 7)
            live[int(random.integers(12))] = empty(shape, torch.float32).fill_(step)[:, :1], step
            assert all((view == value).all() for view, value in live.values())
        live.clear()
        assert empty((1, 1, 1, 1), torch.float32).data_ptr() == arena.memory.ctypes.data
