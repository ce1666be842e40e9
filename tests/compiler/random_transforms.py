"""Random compositions of the transformations, around a random scan.

Each takes a function from a dict of tensors to a list of them, and returns another such function.
"""

import numpy as np

import tinygrad_seq as ts
from tinygrad_seq.tree import flatten


class Transforms:
    def __init__(self, rng, draw):
        """`draw()` gives other arrays that the function may be called on."""
        self.rng, self.draw = rng, draw

    def _loss(self):
        """A sum with another weight for each element. It is pure, so it makes them by `sin`."""
        phase = self.rng.uniform(0, 6)

        def loss(results):
            total = ts.tensor(0.0)
            for n, each in enumerate(results):
                weights = np.sin(phase + n + 1.7 * np.arange(each.size)).reshape(each.shape)
                total = total + (each * weights).sum() / max(each.size, 1) ** 0.5
            return total

        return loss

    def _some(self, names):
        return [name for name in names if self.rng.random() < 0.6] or names[:1]

    def _moved(self, function, count):
        """A function of the inputs and a few numbers, each of which moves all inputs."""
        directions = [{n: np.nan_to_num(v) for n, v in self.draw().items()} for _ in range(count)]

        def moved(inputs, by):
            shifts = {
                name: sum(by[n] * d[name] for n, d in enumerate(directions)) for name in inputs
            }
            return function({name: each + shifts[name] for name, each in inputs.items()})

        return moved

    def gradient(self, function):
        loss, names = self._loss(), self._some(list(self.draw()))

        def transformed(inputs):
            both = ts.value_and_grad(lambda part: loss(function(inputs | part)))
            return flatten(both({name: inputs[name] for name in names}))[0]

        return transformed

    def jvp(self, function):
        drawn = self.draw()
        tangents = {name: np.nan_to_num(drawn[name]) for name in self._some(list(drawn))}

        def transformed(inputs):
            part = {name: inputs[name] for name in tangents}
            return flatten(ts.jvp(lambda part: function(inputs | part), (part,), (tangents,)))[0]

        return transformed

    def jacobian(self, function):
        count, losses = self.rng.integers(1, 4), [self._loss(), self._loss()]
        moved = self._moved(function, count)

        def two_numbers(results):
            return ts.stack([loss(results) for loss in losses])

        return lambda inputs: [
            ts.jacobian(lambda by: two_numbers(moved(inputs, by)), np.zeros(count))
        ]

    def hessian(self, function):
        moved, loss = self._moved(function, 2), self._loss()
        return lambda inputs: [ts.hessian(lambda by: loss(moved(inputs, by)), np.zeros(2))]

    def _stacks(self):
        """A function that gives some of the inputs another slice."""
        drawn = self.draw()
        others = {name: drawn[name] for name in self._some(list(drawn))}
        return lambda inputs: {name: ts.stack([inputs[name], v]) for name, v in others.items()}

    def vmap(self, function):
        stacks = self._stacks()
        return lambda inputs: ts.vmap(lambda part: function(inputs | part))(stacks(inputs))

    def inside_a_step(self, function):
        stacks, loss = self._stacks(), self._loss()

        def transformed(inputs):
            def step(part, total):
                results = function(inputs | part)
                return results, ts.tanh(total) + loss(results)

            return flatten(ts.scan(step, stacks(inputs), ts.tensor(0.0)))[0]

        return transformed

    def composed(self, function, only_values):
        """Return the function under one or two transformations, and their names.

        A rule that is not linear defines a first gradient alone, so it asks for `only_values`.
        """
        names = ["vmap", "inside_a_step"]
        names += [] if only_values else ["gradient", "gradient", "jvp", "jacobian", "hessian"]
        chosen = [str(name) for name in self.rng.choice(names, self.rng.integers(1, 3))]
        if "hessian" in chosen and not {"vmap", "inside_a_step"} & set(chosen):
            chosen = ["hessian"]  # with the final gradient, that is a third derivative already
        for name in chosen:
            function = getattr(self, name)(function)
        return function, chosen
