"""Translate with an encoder, an attending decoder and beam search.

The folder holds train, dev and test files for each language, such as train.en and train.ja, with
one sentence a line and spaces between the words.
"""

import argparse
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import common
import numpy as np
import sacrebleu
from readers import Sentence, read_parallel, show

import tinygrad_seq as ts
from tinygrad_seq import data, nn

START, END, UNKNOWN = range(3)


class Vocabulary:
    """Ids for the words that occur at least twice."""

    def __init__(self, sentences: Iterable[Sentence], path: Path) -> None:
        counts = Counter(word for sentence in sentences for word in sentence)
        self.words = ["<s>", "</s>", "<unk>", *(word for word, n in counts.items() if n > 1)]
        self.ids = {word: n for n, word in enumerate(self.words) if n > UNKNOWN}
        if sum(n == 1 for n in counts.values()) > counts.total() / 2:
            sys.exit(f"Most words of {path} occur once. Put spaces between words, or add text.")

    def encode(self, sentence: Sentence) -> np.ndarray:
        return np.array([*(self.ids.get(word, UNKNOWN) for word in sentence), END])


class Attending(nn.Cell):
    """Any cell, with attention over a memory. Each output is fed into the next step."""

    def __init__(self, size: int, n_memory: int, args: argparse.Namespace) -> None:
        self.cell = common.CELLS[args.cell](2 * size, args.hidden)
        self.combine = nn.Linear(n_memory + args.hidden, size)
        self.dropout = nn.Dropout(args.dropout)

    def initial_state(self, batch_size: int) -> tuple[ts.Tensor, Any]:
        y = ts.zeros((batch_size, self.combine.out_features))
        return y, self.cell.initial_state(batch_size)

    def begin(self, batch_size: int, **context: Any) -> dict[str, Any]:
        return {**context, "own": self.cell.begin(batch_size)}  # such as the cell's dropout mask

    def forward(
        self,
        x: ts.Tensor,
        state: Any,
        keys: ts.Tensor,
        memory: ts.Tensor,
        real: ts.Tensor,
        own: dict,
    ) -> tuple[ts.Tensor, Any]:
        y, inner = state
        h, inner = self.cell(ts.concatenate([x, y], axis=-1), inner, **own)
        weights = ts.softmax(ts.einsum("bsd,bd->bs", keys, h), mask=real).named("attention")
        read = ts.einsum("bs,bsd->bd", weights, memory)
        y = self.dropout(ts.tanh(self.combine(ts.concatenate([read, h], axis=-1))))
        return y, (y, inner)


class Translator(nn.Module):
    def __init__(self, sources: int, targets: int, args: argparse.Namespace) -> None:
        size, half = args.embedding, (args.hidden + 1) // 2
        self.source_words = nn.Embedding(sources, size)
        self.target_words = nn.Embedding(targets, size)
        for table in (self.source_words.W, self.target_words.W):
            table.assign(table.numpy() / 10)  # small enough to give logits too: see `output`
        self.bias = nn.Parameter(np.zeros(targets))
        self.dropout = nn.Dropout(args.dropout)
        cells = [common.CELLS[args.cell](size, half) for _ in range(2)]
        self.encoder = nn.Bidirectional(*map(nn.Recurrent, cells))
        self.to_keys = nn.Linear(2 * half, args.hidden, bias=False)
        self.to_start = nn.Linear(2 * half, size)
        self.decoder = nn.Recurrent(Attending(size, 2 * half, args))

    def encode(self, sentences: Iterable[np.ndarray]) -> tuple[Any, dict[str, ts.Tensor]]:
        """The decoder's first state, and its context."""
        ids, lengths = data.pad_sequences(sentences)
        ys, _ = self.encoder(self.dropout(self.source_words(ids) * 5), lengths=lengths)
        memory, real = ys.swapaxes(0, 1), ts.sequence_mask(lengths).T
        summary = ts.tanh(self.to_start(ys.sum(0) / lengths[:, None]))
        state = summary, self.decoder.initial_state(len(lengths))[1]
        return state, {"keys": self.to_keys(memory), "memory": memory, "real": real}

    def embed(self, ids: Any) -> ts.Tensor:
        return self.dropout(self.target_words(ids) * 5)

    def output(self, ys: ts.Tensor) -> ts.Tensor:
        return ys @ self.target_words.W.T + self.bias  # one table both reads and writes words

    def forward(self, sources: Iterable[np.ndarray], targets: Iterable[np.ndarray]) -> tuple:
        """The mean loss of the targets' words, each given the true ones before it; their count."""
        ids, lengths = data.pad_sequences([[START, *target] for target in targets])
        ys, _ = self.decoder(self.embed(ids[:-1]), *self.encode(sources), lengths=lengths - 1)
        real = ts.sequence_mask(lengths - 1).numpy()  # logits are dear: make none for the padding
        return ts.cross_entropy(self.output(ys[real]), ids[1:][real]), real.sum()

    def losses(self, batches: Iterable[tuple]) -> Iterator[tuple[ts.Tensor, int]]:
        return (self(*batch) for batch in batches)

    @ts.no_grad()
    def translate(self, sentences: list[np.ndarray], beam_size: int) -> Iterator[np.ndarray]:
        """Each sentence's translation, with its END."""
        for first in range(0, len(sentences), 50):
            batch = sentences[first : first + 50]
            tokens, lengths, _ = nn.beam_search(
                self.decoder,
                START,
                2 * max(map(len, batch)) + 10,
                *self.encode(batch),
                end=END,
                beam_size=beam_size,
                length_penalty=1.0,
                embed=self.embed,
                output=self.output,
            )
            yield from (row[:length] for row, length in zip(tokens.T, lengths))


def looked_up(training: list[tuple], sentences: Iterable[Sentence]) -> Iterator[Sentence]:
    """The baseline: the translation of the training sentence with the most words in common."""
    rows_with = defaultdict(list)
    for row, (source, _) in enumerate(training):
        for word in set(source):
            rows_with[word].append(row)
    sizes = np.array([len(set(source)) for source, _ in training])
    for words in map(set, sentences):
        shared = np.zeros(len(training))
        for word in words:
            shared[rows_with[word]] += 1
        yield training[np.argmax(shared / (sizes + len(words) - shared))][1]


def bleu(translations: Iterable[Sentence], pairs: list[tuple]) -> float:
    ours, theirs = list(map(" ".join, translations)), [" ".join(target) for _, target in pairs]
    return sacrebleu.corpus_bleu(ours, [theirs], tokenize="none", force=True).score


def plot(attention: np.ndarray, source: Sentence, target: Sentence, path: Path) -> None:
    figure = common.new_figure(3 + 0.35 * len(source), 1.8 + 0.3 * len(target))
    axes = figure.subplots()
    figure.colorbar(axes.imshow(attention, "Blues", vmin=0, vmax=1), label="attention")
    axes.set_xticks(range(len(source)), source, rotation=60, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(target)), target)
    axes.set(xlabel="source", ylabel="translation")
    common.save_figure(figure, path)


def main(argv: list[str] | None = None) -> None:
    defaults = {"hidden": 256, "dropout": 0.2, "epochs": 6, "batch_size": 64, "weight_decay": 0.05}
    parser = common.options("translation", __doc__, **defaults)
    parser.add_argument("folder", type=Path, help="holds the six files")
    parser.add_argument("--source", default="en", help="the ending of the files to translate")
    parser.add_argument("--target", default="ja", help="the ending of their translations")
    parser.add_argument("--embedding", type=common.count, default=160, help="a word's features")
    parser.add_argument("--beam-size", type=common.count, default=5, help="1 is greedy")
    parser.add_argument("--plot", help="a sentence to plot, instead of the first of the test")
    common.add_encoding(parser)
    args = parser.parse_args(argv)

    files = [
        [args.folder / f"{part}.{language}" for language in (args.source, args.target)]
        for part in ("train", "dev", "test")
    ]
    training, validation, test = (read_parallel(one, other, args.encoding) for one, other in files)
    sources, targets = map(Vocabulary, zip(*training), files[0])

    def batches(pairs: list[tuple], shuffle: bool = False) -> list[tuple]:
        groups = data.bucketed_batches([len(pair[1]) for pair in pairs], args.batch_size, shuffle)
        encoded = [(sources.encode(source), targets.encode(target)) for source, target in pairs]
        return [tuple(zip(*(encoded[row] for row in rows))) for rows in groups]

    def translated(pairs: list[tuple]) -> list[Sentence]:
        found = model.translate([sources.encode(source) for source, _ in pairs], args.beam_size)
        return [[targets.words[token] for token in ids if token != END] for ids in found]

    ts.seed(args.seed)
    model = Translator(len(sources.words), len(targets.words), args)
    source = [training, validation, args.embedding]
    common.fit(args, model, lambda: batches(training, True), batches(validation), source)

    print(f"Validation BLEU: {bleu(translated(validation), validation):.1f}")
    translations = translated(test)
    baseline = bleu(looked_up(training, (source for source, _ in test)), test)
    print(f"Test BLEU: {bleu(translations, test):.1f} (nearest training sentence: {baseline:.1f})")
    lines = "".join(" ".join(sentence) + "\n" for sentence in translations)
    common.save_text(lines, args.out / "translations.txt")

    words = args.plot.split() if args.plot else test[0][0]
    ids = [sources.encode(words)]
    [found] = model.translate(ids, args.beam_size)
    with ts.record("attention") as recording:
        model(ids, [found])
    written = [targets.words[token] for token in found]
    show(" ".join([*words, "->", *written]))
    plot(recording.values["attention"][:, 0], [*words, "</s>"], written, args.out / "attention.png")


if __name__ == "__main__":
    main()
