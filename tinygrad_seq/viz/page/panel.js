// The words and numbers beside the graph.

const button = (words, onclick) => Object.assign(make("button", "", words), { type: "button", onclick });

class Panel {
  constructor(element, story) {
    this.element = element;
    this.story = story;
    this.result = story.variables[story.root];
  }

  show(...children) {
    this.element.replaceChildren(...make("div", "", ...children).childNodes);
    this.element.scrollTop = 0;
  }

  heading(phase, actor) {
    const { title, layer } = actor ? this.story.blocks[actor.block] : {};
    const where = make("span", "tgs-note", [title, layer].filter(Boolean).join(" · "));
    return make("div", "tgs-heading", make("span", `tgs-phase tgs-${phase}`, phase), where);
  }

  derivative(label) {
    const result = isScalar(this.story.arrays[this.result.value]) ? "" : "Σ";
    return `∂${result}${this.result.name}/∂${label}`;
  }

  // `label = value`, on one line for a scalar.
  value(label, index, role) {
    const view = arrayView(this.story.arrays[index]);
    const line = make("div", "tgs-value", make("span", "tgs-math", `${label} = `), view);
    if (role) line.dataset.role = role;
    return line;
  }

  section(title, ...children) {
    return make("div", "tgs-section", make("div", "tgs-title", title), ...children);
  }

  sourceLine(actor) {
    const [place, line] = [this.story.texts[actor.place], this.story.texts[actor.line]];
    return this.section("Source", line ? make("pre", "", line) : null, make("div", "tgs-note", place));
  }

  ruleSource(actor, open) {
    const source = this.story.texts[actor.rule];
    if (!source) return null;
    const summary = make("summary", "tgs-note", `The rule of ${actor.name}, as written`);
    return Object.assign(make("details", "tgs-section", summary, make("pre", "", source)), { open });
  }

  equation(actor) {
    return make("div", "tgs-equation", `${actor.label} = ${actor.formula}`);
  }

  start(visit) {
    const total = this.story.actors.reduce((sum, actor) => sum + (actor.operations ?? 1), 0);
    const count = `${total.toLocaleString("en")} operation${total === 1 ? "" : "s"}`;
    this.show(
      this.heading("start"),
      make("div", "tgs-equation", `The graph of ${this.result.name}`),
      make("p", "", `Forward computes it in ${count}. Backward then visits them in reverse, `,
        "and applies the chain rule at each."),
      this.onesNote(),
      this.troubleNote(visit),
      make("p", "", "Step with Next, or with the ← and → keys. Click a node to look inside it."),
      make("p", "tgs-note", "Drag to move the picture. To zoom, hold Ctrl and scroll, or pinch."),
    );
  }

  // Where the first NaN or infinity is made, with a button that goes there.
  troubleNote(visit) {
    const { actors, arrays, blocks, variables } = this.story;
    const bad = (index) => /nan|inf/.test(arrays[index].numbers ?? arrays[index].statistics);
    const forward = actors.findIndex((actor) => !actor.steps && bad(variables[actor.out].value));
    const backward = actors.findLastIndex((actor) => actor.flows.some((flow) => bad(flow.sent)));
    const index = forward < 0 ? backward : forward;
    if (index < 0) return null;
    const { name = "the folded steps", block } = actors[index];
    const where = [name, blocks[block].title.replaceAll(" ", "\u00a0")].filter(Boolean).join(" at ");
    return make("p", "tgs-trouble", make("span", "tgs-nan", "NaN or ∞"),
      ` first shows going ${forward < 0 ? "backward" : "forward"}, in ${where}. `,
      button("Go there", () => visit(index, forward < 0)));
  }

  onesNote() {
    const { shape } = this.story.arrays[this.result.value];
    if (isScalar({ shape })) return null;
    return make("p", "", `${this.result.name} has shape ${shapeText(shape)} and is not a scalar, `,
      "so backward starts from ones. The gradients are those of its sum.");
  }

  forward(actor) {
    if (actor.steps) return this.show(this.heading("forward", actor), this.foldNote(actor));
    const { variables } = this.story;
    const inputs = actor.inputs.filter((input) => variables[input.variable].kind !== "constant");
    const label = actor.worked ? `${actor.label} = ${actor.worked}` : actor.label;
    this.show(
      this.heading("forward", actor),
      this.equation(actor),
      this.section(`Result of ${actor.name}`, this.value(label, variables[actor.out].value, "result")),
      this.section("From", inputs.map((i) => this.value(i.label, variables[i.variable].value)),
        this.unlistedNote(actor)),
      this.sourceLine(actor),
    );
  }

  foldNote(actor) {
    const [steps, operations] = [actor.steps, actor.operations].map((n) => n.toLocaleString("en"));
    return [
      make("div", "tgs-equation", `${steps} folded step${actor.steps > 1 ? "s" : ""}`),
      make("p", "", `Their ${operations} operations run like the rest, and count in every number `,
        "shown. To see some of them, name them in steps=."),
    ];
  }

  unlistedNote(actor) {
    const count = actor.unlisted.toLocaleString("en");
    return actor.unlisted ? make("div", "tgs-note", `and ${count} values of folded steps`) : null;
  }

  seed() {
    this.show(
      this.heading("backward"),
      make("div", "tgs-equation", "Backward begins"),
      this.onesNote() ?? make("p", "", "The derivative of the result with respect to itself is 1."),
      this.section("Result", this.value(this.result.name, this.result.value)),
      this.section("Gradient", this.value(this.derivative(this.result.name), this.result.grad)),
    );
  }

  backward(actor) {
    const heading = this.heading("backward", actor);
    const flows = actor.flows.map((flow) => this.flow(flow, actor));
    if (actor.steps) return this.show(heading, this.foldNote(actor), flows);
    const { grad } = this.story.variables[actor.out];
    const arriving = grad === null
      ? make("p", "", "No gradient reaches this node.")
      : this.value(`grad = ${this.derivative(actor.label)}`, grad, "arriving");
    this.show(
      heading,
      this.equation(actor),
      this.section("Arrives", arriving),
      flows,
      this.unlistedNote(actor),
      this.sourceLine(actor),
      this.ruleSource(actor, actor.flows.some((flow) => !flow.formula)),
    );
  }

  // What goes to one input, and the sum that it joins there.
  flow(flow, actor) {
    const { uses } = this.story.variables[flow.variable];
    const rule = flow.formula ?? (actor.steps ? "their sum" : `the rule of ${actor.name}`);
    const worked = flow.worked && /[ (]/.test(flow.worked) ? ` = ${flow.worked}` : "";
    const section = this.section(
      ["Goes to ", make("span", "tgs-name", flow.label)],
      this.value(flow.summed ? `Σ ${rule}` : rule + worked, flow.sent, "sent"),
      flow.summed ? make("div", "tgs-note", `Σ sums over the repeats of ${flow.label}, which was broadcast.`) : null,
      uses > 1 ? this.runningSum(flow, uses) : null,
    );
    section.classList.add("tgs-flow");
    section.dataset.variable = flow.variable;
    return section;
  }

  runningSum(flow, uses) {
    const [count, total] = [flow.count, uses].map((n) => n.toLocaleString("en"));
    const done = flow.count === uses;
    const note = done ? (uses === 2 ? "Sum of both uses" : `Sum of all ${total} uses`) : `Running sum, ${count} of ${total} uses`;
    if (flow.before === null) return make("div", "tgs-sum tgs-note", `${note}: it starts here.`);
    const [before, sent] = [flow.before, flow.sent].map((index) => this.story.arrays[index]);
    let terms = "sum so far + this";
    if (isScalar(sent)) {
      const [a, b] = [before, sent].map((array) => parseNumbers(array.numbers)[0]);
      terms = `${numberText(a)} ${b < 0 ? "−" : "+"} ${numberText(Math.abs(b))}`;
    }
    const label = done ? `${this.derivative(flow.label)} = ${terms}` : terms;
    return make("div", "tgs-sum", make("div", "tgs-note", note), this.value(label, flow.sum, "sum"));
  }

  end() {
    const leaves = this.story.variables.filter((each) => each.maker === null && each.grad !== null);
    const line = (leaf) => this.value(this.derivative(leaf.path ?? leaf.name), leaf.grad, "gradient");
    const title = make("div", "tgs-title", "What backward adds to .grad");
    this.show(
      this.heading("done"),
      make("div", "tgs-equation", "Every gradient is complete"),
      this.onesNote(),
      make("div", "tgs-section tgs-whole", title, make("div", "tgs-list", leaves.map(line))),
    );
  }

  inspect(title, close, ...children) {
    const heading = make("div", "tgs-heading", make("span", "tgs-phase", title), button("Close", close));
    this.show(heading, ...children);
  }

  // A clicked variable. `reader` stands in for the line that made a leaf.
  variable(index, close) {
    const { actors, arrays, variables } = this.story;
    const variable = variables[index];
    const reader = actors.find((actor) => actor.inputs?.some((input) => input.variable === index));
    const maker = actors[variable.maker];
    const source = maker?.formula ? maker : reader;
    const { shape } = arrays[variable.value];
    const facts = [variable.path, shapeWords(shape), variable.dtype];
    const none = variable.needsGrad ? "No gradient reaches it." : "It needs no gradient.";
    const gradient = variable.grad === null
      ? make("p", "", none)
      : this.value(this.derivative(variable.name), variable.grad, "gradient");
    this.inspect(
      { named: "value", plain: "value" }[variable.kind] ?? variable.kind,
      close,
      make("div", "tgs-equation", variable.name, maker?.formula ? ` = ${maker.formula}` : null),
      make("div", "tgs-note", facts.filter((fact) => fact && fact !== variable.name).join(" · ")),
      this.section("Value", this.value(variable.name, variable.value, "value")),
      this.section(variable.uses > 1 ? `Gradient, summed over ${variable.uses} uses` : "Gradient", gradient),
      source ? this.sourceLine(source) : null,
    );
  }

  // A clicked function or fold, with buttons that take the walk there.
  actor(index, close, visit) {
    const actor = this.story.actors[index];
    const buttons = make("p", "tgs-group",
      button("Go to its forward", () => visit(index, false)),
      button("Go to its backward", () => visit(index, true)));
    if (actor.steps) return this.inspect("fold", close, this.foldNote(actor), buttons);
    const { value, grad, dtype } = this.story.variables[actor.out];
    const { shape } = this.story.arrays[value];
    this.inspect(
      "function",
      close,
      this.equation(actor),
      make("div", "tgs-note", `${actor.name} · ${shapeWords(shape)} · ${dtype}`),
      buttons,
      this.section("Result", this.value(actor.label, value, "value")),
      grad === null ? null : this.section("Gradient", this.value(this.derivative(actor.label), grad, "gradient")),
      this.sourceLine(actor),
      this.ruleSource(actor, true),
    );
  }
}
