"""The device must be loaded before torch is, so the tests marked `null_gpu` run in a process of their own."""

import subprocess
import sys

import pytest
import torch

from tests import null_gpu


@pytest.mark.skipif(null_gpu.LOADED or not null_gpu.CAN_BUILD, reason="needs Linux, gcc and a CUDA 13 build of torch")
def test_the_cuda_path():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "null_gpu", "-p", "no:benchmark", "-p", "no:cacheprovider"]
    subprocess.run(command, cwd=null_gpu.ROOT, env=null_gpu.environment(), check=True)


@pytest.mark.null_gpu
def test_the_device_counts_launches_graphs_and_syncs():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1).mul_(2)
    with null_gpu.counts() as seen:
        graph.replay()
        x.sum().item()
    assert (seen.graph_launches, seen.graph_kernels, seen.launches, seen.syncs) == (1, 2, 1, 1)
