"""The runs behind the files here, which version 0.2.0 wrote by running this script.

Each file is saved after `train`, and its `extra` holds the outcome of training once more.
"""

import itertools
from pathlib import Path

import numpy as np

import tinygrad_seq as ts
from tinygrad_seq import nn, optim

OPTIMISERS = {
    "SGD": {"momentum": 0.9},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {},
}
SCHEDULES = {
    "StepLR": {"step_size": 2, "gamma": 0.5},
    "CosineAnnealingLR": {"T_max": 9},
    "ReduceLROnPlateau": {"patience": 1, "factor": 0.5},
}
RUNS = list(itertools.product(OPTIMISERS, SCHEDULES))


def file(*names):
    return Path(__file__).with_name("_".join(names) + ".safetensors")


class Pair(nn.Module):
    def __init__(self, order="ac"):
        for name in order:
            setattr(self, name, nn.Linear(2, 2).astype(np.float64))


def build(optimiser="Adam", schedule="StepLR", order="ac"):
    model = Pair(order)
    optimizer = getattr(optim, optimiser)(model.parameters(), 0.1, **OPTIMISERS[optimiser])
    scheduler = getattr(optim, schedule)(optimizer, **SCHEDULES[schedule])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(model, optimizer, scheduler):
    for _ in range(4):
        optimizer.zero_grad()
        (model.c(model.a(ts.random.uniform((3, 2)))) ** 2).mean().backward()
        optimizer.step()
        scheduler.step(*[1.0] * isinstance(scheduler, optim.ReduceLROnPlateau))
    return model.state_dict()


def with_a_plain_tensor():
    model = Pair()
    model.a.gain = ts.tensor([1.0], requires_grad=True)
    optimizer = optim.Adam(model.parameters())
    return {"model": model, "optimizer": optimizer, "scheduler": optim.StepLR(optimizer, 1)}


if __name__ == "__main__":
    for run in RUNS:
        ts.seed(1)
        train(**(ahead := build(*run)))
        outcome = train(**ahead)
        ts.seed(1)
        train(**(parts := build(*run)))
        ts.save(file(*run), **parts, extra=outcome)
        if run[0] == "SGD":
            ts.save(file(run[1]), scheduler=parts["scheduler"], extra=parts["optimizer"].lr)
    parts["model"].reservoir = np.ones(2)
    ts.save(file("reservoir"), parts["model"])
    train(**(parts := with_a_plain_tensor()))
    ts.save(file("plain"), **parts, extra=parts["optimizer"].state[parts["model"].c.W])
