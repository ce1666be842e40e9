"""Reading a picture back from its markup, and the models that the tests draw."""

import base64
import copy
import json
import re
from xml.etree import ElementTree

import numpy as np

import tinygrad_seq as ts
from tinygrad_seq import cells, nn

SVG = "{http://www.w3.org/2000/svg}"
HOSTILE = ["</script><script>window.ran=1</script>", '"><img src=x onerror="window.ran=1">', "<!--"]


class Told:
    """The data that a walkthrough's script shows."""

    def __init__(self, page):
        (text,) = re.findall(r'<script type="application/json">(.*?)</script>', page.html, re.S)
        self.__dict__.update(json.loads(text))

    def array(self, index):
        """A whole array with NaN for its padding, or else the numbers of its summary."""
        layout, packed, *_ = self.arrays[index]
        layout = self.layouts[layout]
        numbers = np.frombuffer(base64.b64decode(packed), "<f4" if layout["single"] else "<f8")
        if not layout["whole"]:
            return numbers
        array = numbers.reshape(layout["shape"]).astype(float)
        if padding := layout["padding"]:
            np.moveaxis(array, padding["axis"], 0)[padding["rows"]] = np.nan
        return array

    def step(self, time, loop=0):
        """The story of a step that is opened from the timeline."""
        (form,) = [each for each in self.loops[loop]["forms"] if time in each["steps"]]
        row = form["steps"].index(time)

        def word(blank):
            return json.dumps(form["words"][int(blank[1])][row])[1:-1]

        step = copy.copy(self)
        vars(step).update(
            json.loads(re.sub(r"\\uffff(\d+)\\uffff", word, json.dumps(form["story"])))
        )
        columns = (each[row] if isinstance(each, list) else each for each in form["arrays"])
        step.arrays = [self.arrays[index] for index in columns]
        return step

    def value(self, name):
        return self.array(self.variable(name)["value"])

    def variable(self, name):
        (found,) = [each for each in self.variables if name in (each["name"], each["path"])]
        return found

    def grad(self, name):
        return self.array(self.variable(name)["grad"])

    def names(self):
        return [each["name"] for each in self.variables]

    def titles(self):
        return [block["title"] for block in self.blocks if block["title"]]

    def operations(self, name):
        return [actor for actor in self.actors if actor.get("name") == name]

    def flows_to(self, name):
        """In the order of the backward pass."""
        index = self.variables.index(self.variable(name))
        flows = [flow for actor in reversed(self.actors) for flow in actor["flows"]]
        return [flow for flow in flows if flow["variable"] == index]


def groups(picture, *classes):
    """The picture's `<g>` elements that have all of `classes`."""
    root = ElementTree.fromstring(picture.svg)
    return [g for g in root.iter(SVG + "g") if set(classes) <= set(g.get("class", "").split())]


def leaf(value, name=None):
    return ts.tensor(value, requires_grad=True, name=name)


def sequence(steps, batch=2, features=3):
    return np.random.default_rng(0).normal(size=(steps, batch, features))


def loss_of(layer, steps, **options):
    return (layer(sequence(steps), **options)[0] ** 2).mean().named("loss")


class GatedCell(nn.Cell):
    def __init__(self, n_in, n_hidden):
        self.hidden_size = n_hidden
        self.gate = nn.Linear(n_in + n_hidden, n_hidden)
        self.candidate = nn.Linear(n_in + n_hidden, n_hidden)

    def forward(self, x, h):
        f = ts.sigmoid(self.gate(ts.concatenate([x, h], axis=-1))).named("f")
        h = (1 - f) * h + f * ts.tanh(self.candidate(ts.concatenate([x, f * h], axis=-1)))
        return h, h


def scalar_expression():
    a, b = leaf(2.0, "a"), leaf(-3.0, "b")
    return a, b, (ts.tanh((a * b + a**2) / 4) * b).named("loss")


def nan_at_step_17(compile=False):
    w, xs = leaf(0.9, "w"), np.ones((40, 2))
    xs[17, 1] = -9

    def step(x, h):
        h = ts.log(w * h + x + 1)
        return h, h

    with np.errstate(invalid="ignore"):
        return ts.scan(step, xs, np.ones(2), compile=compile)[1].sum()


def encoder_and_decoder():
    embed, head = nn.Embedding(9, 3), nn.Linear(4, 9)
    encoder, decoder = nn.Recurrent(nn.GRUCell(3, 4)), nn.Recurrent(nn.RNNCell(3, 4))
    tokens = np.arange(16).reshape(8, 2) % 9
    _, h = encoder(embed(tokens))
    ys, _ = decoder(embed(tokens[:3]), h)
    return ts.cross_entropy(head(ys), tokens[1:4])


def attention(nan_at=None):
    """The masked attention of docs/cells.md, for 30 steps."""
    xs, lengths = sequence(30, 8), np.array([20, 5, 12, 20, 9, 1, 17, 3])
    encoded, _ = nn.Recurrent(cells.MGUCell(3, 8))(xs[:20], lengths=lengths)
    context = {"memory": encoded.swapaxes(0, 1), "memory_mask": np.arange(20) < lengths[:, None]}
    if nan_at is not None:
        xs[nan_at, 2, 1] = np.nan
    decoder = nn.Recurrent(cells.AttentionDecoderCell(3, 4, n_memory=8))
    return (decoder(xs, context=context)[0] ** 2).mean().named("loss")


def multilayer():
    model = nn.Sequential(nn.Linear(3, 8), ts.tanh, nn.Linear(8, 2))
    return ts.mse_loss(model(sequence(4)[:, 0]), np.ones((4, 2)))


GRAPHS = {
    "scalars": lambda: scalar_expression()[2],
    "multilayer": multilayer,
    "gated": lambda: loss_of(nn.Recurrent(GatedCell(3, 4)), 3),
    "folded": lambda: loss_of(nn.LSTM(3, 4), 30),
    "ragged": lambda: loss_of(nn.GRU(3, 4), 4, lengths=[4, 2]),
    "bidirectional": lambda: loss_of(nn.LSTM(3, 4, num_layers=2, bidirectional=True), 7),
    "translation": encoder_and_decoder,
    "nan": nan_at_step_17,
}
