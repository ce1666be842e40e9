// One step of a loop, opened by itself. Steps that look alike share a form: a story and a scene
// with blanks, and a column of each blank's content in every step. viz/forms.py makes them.

const BLANK = /\uffff(\d+)\uffff/g;

// The story and the scene of a step, or null if the page does not hold it.
function openedStep(graph, scenes, loop, time) {
  const form = graph.loops[loop].forms.find((each) => each.steps.includes(time));
  if (!form) return null;
  const index = form.steps.indexOf(time);
  const pick = (column) => (Array.isArray(column) ? column[index] : column);
  const filled = (_, item) => (typeof item === "string" ? item.replace(BLANK, (_, n) => pick(form.words[n])) : item);
  const story = JSON.parse(JSON.stringify(form.story), filled);
  Object.assign(story, { step: { loop, time }, texts: graph.texts, array: (slot) => graph.array(pick(form.arrays[slot])) });
  const { trouble } = graph;
  if (trouble?.step?.loop === loop && trouble.step.time === time) story.trouble = { ...trouble, actor: trouble.step.actor };

  const scene = scenes[form.scene];
  fillIn(scene, story, graph.scale);
  return { story, scene };
}

function fillIn(scene, story, scale) {
  scene.querySelector(".frame .title").textContent = story.blocks[0].title;
  scene.querySelector(".frame .padded").textContent = story.blocks[0].padding;
  for (const node of scene.querySelectorAll("[data-variable]")) {
    const { name, short, value, alarm } = story.variables[node.dataset.variable];
    node.querySelector("title").textContent = name;
    node.querySelector(".label").firstChild.data = short;
    node.querySelector(".value")?.replaceChildren(` = ${numberText(story.array(value).numbers[0])}`);
    node.classList.toggle("troubled", alarm !== "");
  }
  scene.querySelectorAll(".edge").forEach((edge, index) => {
    const size = story.edges[index] === null ? null : story.array(story.edges[index]).norm;
    const level = levelOf(size, scale);
    edge.setAttribute("class", `edge size-${level}`);
    edge.removeAttribute("stroke-dasharray");
    for (const [name, value] of Object.entries(scale.pens[level])) edge.setAttribute(name, value);
    edge.querySelector("title")?.replaceChildren(`gradient norm ${numberText(size)}`);
  });
}

// Which pen of the legend draws a gradient of this size.
function levelOf(size, { low, high, levels }) {
  if (size === null) return "none";
  if (size === 0) return "zero";
  if (!Number.isFinite(size)) return "nan";
  return clamp(Math.floor(((Math.log10(size) - low) / (high - low)) * levels), 0, levels - 1);
}
