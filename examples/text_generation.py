"""Train a character-level language model on a text, and sample from it.

The first 85% of the text trains it, the next 5% picks the epoch, and the last 10% tests it.
"""

import argparse
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import common
import numpy as np
from char_model import SHORTEST, bigram_loss
from readers import read_text, show

import tinygrad_seq as ts
from tinygrad_seq import data, nn


class LanguageModel(nn.Module):
    def __init__(self, characters: int, args: argparse.Namespace) -> None:
        self.embed = nn.Embedding(characters, 64)
        self.rnn = nn.Recurrent(common.CELLS[args.cell](64, args.hidden))
        self.output = nn.Sequential(nn.Dropout(args.dropout), nn.Linear(args.hidden, characters))

    def losses(self, chunks: Iterable[tuple]) -> Iterator[tuple[ts.Tensor, int]]:
        state = None
        for inputs, targets in chunks:
            ys, state = self.rnn(self.embed(inputs), ts.detach(state))
            yield ts.cross_entropy(self.output(ys), targets), targets.size


def main(argv: list[str] | None = None) -> None:
    parser = common.options(
        "text_generation", __doc__, hidden=384, dropout=0.2, epochs=12, lr=5e-3, weight_decay=0.1
    )
    parser.add_argument("text", type=Path, help="a text file in any language")
    parser.add_argument("--steps", type=common.count, default=64, help="to backpropagate through")
    parser.add_argument("--prompt", help="the sample's start, instead of the text's")
    parser.add_argument("--length", type=common.count, default=600, help="of the sample")
    parser.add_argument("--temperature", type=common.amount, default=0.7, help="0 is greedy")
    common.add_encoding(parser)
    args = parser.parse_args(argv)

    text = read_text(args.text, args.encoding, max(SHORTEST, 2 * args.batch_size))
    prompt = unicodedata.normalize("NFC", args.prompt or text[:20])  # as the text is
    alphabet = sorted(set(text))
    if unknown := set(prompt).difference(alphabet):
        sys.exit(f"--prompt has characters that {args.text} lacks: {''.join(sorted(unknown))!r}.")
    index = {character: number for number, character in enumerate(alphabet)}
    ids = np.array([index[character] for character in text])
    training, validation, test = np.split(ids, [len(ids) * 85 // 100, len(ids) * 90 // 100])

    ts.seed(args.seed)
    model = LanguageModel(len(alphabet), args)
    chunks = data.bptt_chunks(training, args.batch_size, args.steps)
    # Held-out text is read as one row, so that every character counts, with all its context.
    common.fit(
        args, model, lambda: chunks, data.bptt_chunks(validation, 1, 2000), [text, args.steps]
    )
    loss = common.evaluate(model, data.bptt_chunks(test, 1, 2000))
    baseline = bigram_loss(training.tolist(), test.tolist(), len(alphabet))
    print(f"Test loss: {loss:.3f} nats a character (bigram baseline: {baseline:.3f})")

    start = [[index[character]] for character in prompt]
    ends: dict = {"embed": model.embed, "output": model.output}
    tokens, _ = nn.generate(model.rnn, start, args.length, temperature=args.temperature, **ends)
    sample = prompt + "".join(alphabet[token] for token in tokens[:, 0])
    common.save_text(sample, args.out / "sample.txt")
    show(f"\n{sample}")


if __name__ == "__main__":
    main()
