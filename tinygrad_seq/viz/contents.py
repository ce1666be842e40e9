"""All that a page holds besides its picture: the story, the loops' timelines, and any anomaly."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from tinygrad_seq.autograd.nodes import Variable
from tinygrad_seq.autograd.place import Loop, line_of
from tinygrad_seq.viz.arrays import Arrays, Budget, Entry
from tinygrad_seq.viz.forms import Form
from tinygrad_seq.viz.replay import MOST_IN_A_BLOCK
from tinygrad_seq.viz.steps import Step, state_of, steps_of
from tinygrad_seq.viz.story import Story, place_of
from tinygrad_seq.viz.svg import Drawing
from tinygrad_seq.viz.timeline import moment_of

ROOM = 1_500_000  # bytes of whole arrays, for the shown steps and what is outside loops
ALWAYS_WHOLE = 256  # elements
MOST_FORMS = 8  # of one loop. Each is laid out, and some loops have as many as steps.
MOST_PARTS = 4  # of a state, in a timeline


def contents_of(drawing: Drawing) -> tuple[dict[str, Any], list[str]]:
    """The data for the page's script, and the drawings of the steps that it can open."""
    run, arrays = drawing.run, Arrays(Budget(ROOM, ALWAYS_WHOLE, with_maps=True))
    story = Story(run, drawing.names, arrays, {})
    data = story.data()
    folded = dict.fromkeys(block.loop for block in run.blocks if block.folded and block.loop)
    loops = {loop: steps_of(run, arrays, loop) for loop in folded}
    for block, told in zip(run.blocks, data["blocks"]):
        told["loop"] = list(loops).index(block.loop) if block.loop in loops else None
    scenes: list[str] = []
    data["loops"] = [_loop(story, steps, scenes) for steps in loops.values()]
    data |= {"trouble": _trouble(story, loops), "scale": drawing.scale.data()}
    return data | arrays.data() | {"texts": list(story.texts)}, scenes


def _loop(story: Story, steps: list[Step], scenes: list[str]) -> dict[str, Any]:
    """A loop's timeline and forms. Their drawings are added to `scenes`."""
    alike: dict[Hashable, list[Step]] = {}
    for step in steps:
        if len(step.variables) <= 2 * MOST_IN_A_BLOCK and len(step.nodes) <= MOST_IN_A_BLOCK:
            alike.setdefault(step.structure(), []).append(step)
    groups = sorted(alike.values(), key=len, reverse=True)[:MOST_FORMS]
    forms = [Form(story, group) for group in groups]
    labels = {v: form.labels[v][-1] for form in forms for v in form.labels if form.run.home(v)}

    def norms(entries: list[Entry | None]) -> int | None:
        sizes = np.array([0.0 if each is None else each.norm() for each in entries])
        return story.arrays.number(Entry(sizes, None))

    parts = [
        {
            "name": next((labels[v] for v in part.values() if v in labels), "state"),
            "values": norms([step.value(part[step]) if step in part else None for step in steps]),
            "grads": norms([step.grad(part[step]) if step in part else None for step in steps]),
        }
        for part in state_of(story.run, steps)[:MOST_PARTS]
    ]
    told = [form.data() | {"scene": index} for index, form in enumerate(forms, len(scenes))]
    scenes += [form.scene() for form in forms]
    return {
        "title": story.names.loop_title(steps[0].block),
        "steps": [step.time for step in steps],
        "parts": parts,
        "forms": told,
    }


def _trouble(story: Story, loops: dict[Loop, list[Step]]) -> dict[str, Any] | None:
    """What `detect_anomaly` says, and where in the picture that is."""
    run, trouble = story.run, story.run.trouble
    if (anomaly := trouble.first) is None:
        return None
    words = f"{anomaly.headline()} ({place_of(line_of(anomaly.source))})."
    if trouble.origin is not None:
        words += f" It came in {_origin(story, trouble.origin)}."

    # An operation that needs no gradient has no node. Then its step's first node stands in.
    loop, time = moment_of(anomaly.scope) or (None, -1)
    nearby = [n for block in run.blocks if block.loop is loop for n in block.rounds.get(time, [])]
    node = trouble.node if trouble.node in run.block_of else next(iter(nearby), None)
    block = None if node is None else run.block_of[node]
    if block and block.folded:
        words += f" That step is in the fold {block.title}."
    step = None
    if loop in loops and node in nearby:
        step = {"loop": list(loops).index(loop), "time": time, "actor": nearby.index(node)}
    return {
        "words": words,
        "advice": anomaly.advice,
        "backward": trouble.backward,
        "actor": run.actors.get(block if block and block.folded else node),
        "step": step,
    }


def _origin(story: Story, leaf: Variable) -> str:
    names = story.names
    is_known = leaf in story.run.variables
    kind = names.kinds[leaf] if is_known else "parameter" if leaf.requires_grad else "input"
    name = names.paths.get(leaf) or names.label(leaf) if is_known else leaf.name
    noun = "weight" if kind == "parameter" else "input"
    return f"the {noun} {name}" if name else f"one of the {noun}s"
