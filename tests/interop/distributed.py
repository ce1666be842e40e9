"""A PyTorch model around one of our layers. As a script, one rank of its distributed training."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed

import tinygrad_seq as ts
from tinygrad_seq import cells, interop, nn


class Hybrid(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        ts.seed(seed)
        torch.manual_seed(seed)
        self.recurrent = interop.to_torch(nn.Recurrent(cells.LayerNormLSTMCell(3, 4)))
        self.head = torch.nn.Linear(4, 1)
        self.double()

    def forward(self, xs, lengths):
        return self.head(self.recurrent(xs, lengths=lengths)[0])


def trained(model, rows):
    generator = torch.Generator().manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(3):
        xs = torch.randn(5, 4, 3, generator=generator, dtype=torch.float64)[:, rows]
        optimizer.zero_grad()
        (model(xs, torch.tensor([5, 2, 3, 4])[rows]) - xs[..., :1]).square().mean().backward()
        optimizer.step()
    return [each.detach() for each in model.parameters()]


if __name__ == "__main__":
    rank, directory = int(sys.argv[1]), Path(sys.argv[2])
    meeting = (directory / "meeting").as_uri()
    distributed.init_process_group("gloo", meeting, timedelta(seconds=60), world_size=2, rank=rank)
    # The ranks start from different weights, and DistributedDataParallel sends out the first's.
    model = torch.nn.parallel.DistributedDataParallel(Hybrid(seed=rank))
    torch.save(trained(model, slice(rank, None, 2)), directory / f"{rank}.pt")
    distributed.destroy_process_group()
