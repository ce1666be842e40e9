"""What the examples share: their options, a training loop that resumes, and plots."""

import argparse
import hashlib
import json
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import _install_hint  # noqa: F401
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.text import Text
from readers import explained
from tqdm import tqdm

import tinygrad_seq as ts
from tinygrad_seq import cells, nn, optim, viz

# Each is built as cell(n_in, n_hidden). Add your own here, and --cell offers it in every example.
CELLS: dict[str, Callable[[int, int], nn.Cell]] = {
    "rnn": nn.RNNCell,
    "lstm": nn.LSTMCell,
    "gru": nn.GRUCell,
    "cfc": cells.CfCCell,
    "gated-deltanet": cells.GatedDeltaNetCell,
    "indrnn": cells.IndRNNCell,
    "jordan": cells.JordanCell,
    "layernorm-lstm": cells.LayerNormLSTMCell,
    "lif": cells.LIFCell,
    "lru": cells.LRUCell,
    "mamba": cells.MambaCell,
    "mgu": cells.MGUCell,
    "mingru": cells.MinGRUCell,
    "mlstm": cells.MLSTMCell,
    "on-lstm": cells.ONLSTMCell,
    "peephole-lstm": cells.PeepholeLSTMCell,
    "slstm": cells.SLSTMCell,
    "ttt-linear": cells.TTTLinearCell,
}
# A run can only go on with the values of these that it began with.
FIXED_OPTIONS = ("cell", "hidden", "dropout", "batch_size", "lr", "weight_decay", "seed")


def bounded(kind: type, low: float, high: float, wanted: str) -> Callable[[str], Any]:
    """The type of an option that is at least `low`, and below `high`."""

    def number(text: str) -> Any:
        if not low <= kind(text) < high:
            raise argparse.ArgumentTypeError(f"expected {wanted}, but got {text}")
        return kind(text)

    return number


count = bounded(int, 1, math.inf, "1 or more")
amount = bounded(float, 0, math.inf, "0 or more")
share = bounded(float, 0, 1, "at least 0 and below 1")
seed = bounded(int, 0, 2**32, "at least 0 and below 2**32")


def options(name: str, description: str | None, **defaults: Any) -> argparse.ArgumentParser:
    """A parser with the options of every example."""
    parser = argparse.ArgumentParser(
        f"{name}.py",
        description=description,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument_group("training").add_argument
    add("--cell", type=str.lower, choices=CELLS, default="lstm", metavar="CELL", help="%(choices)s")
    add("--hidden", type=count, help="the size of the cell's state")
    add("--dropout", type=share, default=0.0, help="the share of features dropped in training")
    add("--epochs", type=count, help="passes over the training data")
    add("--batch-size", type=count, default=32, help="sequences in each update")
    add("--lr", type=amount, default=3e-3, help="the first learning rate; it falls to 0")
    add("--weight-decay", type=amount, default=0.0, help="as in AdamW")
    add("--seed", type=seed, default=0, help="for weights, dropout, shuffling and samples")
    add("--out", type=Path, default=Path("out", name), help="for the checkpoint and the results")
    add("--restart", action="store_true", help="replace the checkpoint instead of resuming it")
    parser.set_defaults(**defaults)
    return parser


def add_encoding(parser: argparse.ArgumentParser) -> None:
    """Add the option of the examples that read text files."""
    parser.add_argument("--encoding", default="utf-8", help="of the files, such as cp932")


@ts.no_grad()
def evaluate(model: Any, batches: Sequence[Any]) -> float:
    """The mean loss, without dropout."""
    losses, weights = zip(*((loss.item(), size) for loss, size in model.eval().losses(batches)))
    return float(np.average(losses, weights=weights))


def fit(
    args: argparse.Namespace,
    model: nn.Module,
    batches: Callable[[], Sequence[Any]],
    validation: Sequence[Any],
    source: Any,
) -> None:
    """Train, with a checkpoint after each epoch. Leave `model` at its best epoch, in eval mode.

    Args:
        model: its `losses(batches)` yields each batch's mean loss, and how many terms that has.
        batches: gives the batches of one epoch.
        validation: the batches that pick the best epoch. If there are none, it is the last.
        source: the data and the example's own settings, which a checkpoint must match.
    """
    path = args.out / "checkpoint.safetensors"
    optimizer = optim.AdamW(model.parameters(), lr=args.lr, weight_decay=args.weight_decay)
    run: dict[str, Any] = {
        "options": {name: getattr(args, name) for name in FIXED_OPTIONS},
        "source": hashlib.sha256(
            json.dumps(source, default=np.ndarray.tolist).encode()
        ).hexdigest(),
        "training": [],
        "validation": [],
    }
    with explained(args.out):
        args.out.mkdir(parents=True, exist_ok=True)
    if path.exists() and not args.restart:
        run = resume(path, run, model, optimizer)

    try:
        for epoch in range(len(run["training"]), args.epochs):
            run["training"].append(train_epoch(args, model, optimizer, batches(), epoch))
            if validation:
                run["validation"].append(evaluate(model, validation))
                print(f"Epoch {epoch + 1}: validation loss {run['validation'][-1]:.4f}", flush=True)
            if not validation or np.argmin(run["validation"]) == epoch:
                run["best_epoch"], run["best"] = epoch + 1, model.state_dict()
            with explained(path):
                ts.save(path, model=model, optimizer=optimizer, extra=run)
    except KeyboardInterrupt:
        sys.exit("Stopped. Run it again, without --restart, to go on from the last whole epoch.")
    model.load_state_dict(run["best"])
    model.eval()
    print(f"Using the weights of epoch {run['best_epoch']}.")
    plot_losses(run, args.out / "losses.png")


def train_epoch(
    args: argparse.Namespace,
    model: Any,
    optimizer: optim.AdamW,
    batches: Sequence[Any],
    epoch: int,
) -> float:
    """Make one update for each batch. Return the mean loss."""
    total = terms = 0.0
    with tqdm(batches, f"epoch {epoch + 1}/{args.epochs}", leave=False) as bar:
        for step, (loss, size) in enumerate(model.train().losses(bar)):
            # The rate follows from the progress alone, so a resumed run may have more --epochs.
            progress = (epoch + step / len(batches)) / args.epochs
            optimizer.param_groups[0]["lr"] = args.lr * math.cos(progress * math.pi / 2) ** 2
            optimizer.zero_grad()
            loss.backward()
            norm = optim.clip_grad_norm(model.parameters(), 1.0)
            if not math.isfinite(loss.item() + float(norm)):
                sys.exit(f"Training diverged in epoch {epoch + 1}. Try --restart and a lower --lr.")
            optimizer.step()
            total, terms = total + loss.item() * size, terms + size
            bar.set_postfix(loss=f"{total / terms:.3f}", refresh=False)
    return float(total / terms)


def resume(path: Path, new: dict[str, Any], model: nn.Module, optimizer: optim.AdamW) -> Any:
    """Load the run that `path` holds, if it is the one that `new` describes."""
    remedy = "Choose another --out, or pass --restart to replace it."
    try:
        old = ts.load(path)
        if not isinstance(old, dict) or not new.keys() <= old.keys():
            sys.exit(f"{path} was not written by these examples. {remedy}")
        for name, value in old["options"].items():
            if value != new["options"][name]:
                sys.exit(f"{path} holds a run with --{name.replace('_', '-')} {value}. {remedy}")
        if old["source"] != new["source"]:
            sys.exit(f"{path} holds a run on other data, or on data cut another way. {remedy}")
        ts.load(path, model=model, optimizer=optimizer)
    except (OSError, ValueError) as error:
        sys.exit(f"{error}. {remedy}")
    print(f"Resuming {path} after epoch {len(old['training'])}.")
    return old


def new_figure(width: float, height: float) -> Figure:
    """A figure of so many inches, whose labels may hold dollar signs."""
    matplotlib.rcParams["text.parse_math"] = False
    return Figure((width, height), dpi=120, layout="constrained")


def save_figure(figure: Figure, path: Path) -> None:
    """Write the figure, in fonts that have its labels' characters, and say where."""
    labels = figure.findobj(Text)
    families = viz.font_families("".join(label.get_text() for label in labels))
    for label in labels:
        label.set_fontfamily(families)
    with explained(path):
        figure.savefig(path)
    print(f"Wrote {path}")


def save_text(text: str, path: Path) -> None:
    """Write the text, and say where."""
    with explained(path):
        path.write_text(text, "utf-8")
    print(f"Wrote {path}")


def plot_losses(run: dict[str, Any], path: Path) -> None:
    """Plot each epoch's losses."""
    figure = new_figure(6, 3.5)
    axes = figure.subplots()
    for name in ("training", "validation"):
        if run[name]:
            axes.plot(range(1, len(run[name]) + 1), run[name], ".-", label=name)
    axes.axvline(run["best_epoch"], color="grey", linestyle=":", label="epoch used")
    axes.set(xlabel="epoch", ylabel="loss")
    axes.locator_params("x", integer=True)
    axes.legend()
    save_figure(figure, path)
