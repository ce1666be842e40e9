// The words and numbers beside the graph.

class Panel {
  // `walk` takes the buttons' orders.
  constructor(element, walk) {
    Object.assign(this, { element, walk, choices: new Choices() });
  }

  get story() {
    return this.walk.story;
  }

  // The whole graph's result, also while one step is open.
  get result() {
    const { variables, root, array } = this.walk.graph;
    return { ...variables[root], array: array(variables[root].value) };
  }

  show(...children) {
    this.element.replaceChildren(...make("div", "", ...children).childNodes);
    this.element.scrollTop = 0;
  }

  heading(phase, actor) {
    const { title, layer, padding } = actor ? this.story.blocks[actor.block] : {};
    const where = make("span", "tgs-note", [title, layer, padding].filter(Boolean).join(" · "));
    return make("div", "tgs-heading", make("span", `tgs-phase tgs-${phase}`, phase), where);
  }

  derivative(label) {
    return `∂${this.result.array.isScalar ? "" : "Σ"}${this.result.name}/∂${label}`;
  }

  // `label = value`, on one line for a scalar.
  value(label, index, role, digits) {
    const view = arrayView(this.story.array(index), this.choices, digits);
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
    const title = `The rule of ${actor.name}, as written`;
    return make("div", "tgs-section", this.choices.details("rule", open, title, make("pre", "", source)));
  }

  equation(actor) {
    return make("div", "tgs-equation", `${actor.label} = ${actor.formula}`);
  }

  start() {
    const total = this.story.actors.reduce((sum, actor) => sum + (actor.operations ?? 1), 0);
    const count = `${total.toLocaleString("en")} operation${total === 1 ? "" : "s"}`;
    this.show(
      this.heading("start"),
      make("div", "tgs-equation", `The graph of ${this.result.name}`),
      make("p", "", `Forward computes it in ${count}. Backward then visits them in reverse, `,
        "and applies the chain rule at each."),
      this.onesNote(),
      this.troubleNote(true),
      make("p", "", "Step with Next, or with the ← and → keys. Click a node to look inside it."),
      make("p", "tgs-note", "Drag to move the picture. To zoom, hold Ctrl and scroll, or pinch."),
    );
  }

  // What detect_anomaly says, if anything, and a button that goes there.
  troubleNote(withButton) {
    const { trouble } = this.walk.graph;
    if (!trouble) return null;
    return make("div", "tgs-trouble",
      make("p", "", make("span", "tgs-nan", "NaN or ∞"), " ", trouble.words),
      make("p", "tgs-note", trouble.advice),
      withButton && trouble.actor !== null && button("Go there", () => this.walk.visitTrouble()));
  }

  troubleAt(actor, backward) {
    const { actors, trouble } = this.story;
    return trouble && actors[trouble.actor] === actor && trouble.backward === backward ? this.troubleNote(false) : null;
  }

  onesNote() {
    const { shape, isScalar } = this.result.array;
    if (isScalar) return null;
    return make("p", "", `${this.result.name} has shape ${shapeText(shape)} and is not a scalar, `,
      "so backward starts from ones. The gradients are those of its sum.");
  }

  forward(actor) {
    if (actor.steps) return this.show(this.heading("forward", actor), this.foldNote(actor));
    const { variables } = this.story;
    const out = variables[actor.out];
    const inputs = actor.inputs.filter((input) => variables[input.variable].kind !== "constant");
    const label = actor.worked ? `${actor.label} = ${actor.worked}` : actor.label;
    this.show(
      this.heading("forward", actor),
      this.equation(actor),
      this.troubleAt(actor, false),
      this.section(`Result of ${actor.name}`, this.value(label, out.value, "result", out.digits)),
      this.section("From", inputs.map((i) => this.value(i.label, i.value, "from", variables[i.variable].digits)),
        this.unlistedNote(actor)),
      this.sourceLine(actor),
    );
  }

  foldNote(actor) {
    const [steps, operations] = [actor.steps, actor.operations].map((n) => n.toLocaleString("en"));
    return [
      make("div", "tgs-equation", `${steps} folded step${actor.steps > 1 ? "s" : ""}`),
      make("p", "", `Their ${operations} operations run like the rest, and count in every number `,
        "shown. Click a step of their timeline to open it."),
      make("p", "", button("Timeline", () => this.walk.showTimeline(actor))),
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
      this.troubleAt(actor, true),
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
      flow.sent === null
        ? make("div", "tgs-value tgs-math", rule)
        : this.value(flow.summed ? `Σ ${rule}` : rule + worked, flow.sent, "sent"),
      flow.summed ? make("div", "tgs-note", `Σ sums over the repeats of ${flow.label}, which was broadcast.`) : null,
      uses > 1 || flow.carried ? this.runningSum(flow, uses) : null,
    );
    section.classList.add("tgs-flow");
    section.dataset.variable = flow.variable;
    return section;
  }

  runningSum(flow, uses) {
    const total = uses.toLocaleString("en");
    if (this.story.step) return make("div", "tgs-sum tgs-note", `One of ${total} uses, which add up.`);
    const [count, done] = [flow.count.toLocaleString("en"), flow.count === uses];
    const note = done ? (uses === 2 ? "Sum of both uses" : `Sum of all ${total} uses`) : `Running sum, ${count} of ${total} uses`;
    if (flow.carried) {
      const label = `${this.derivative(flow.label)} = its uses + what came back across the padding`;
      return make("div", "tgs-sum", this.value(label, flow.sum, "sum"));
    }
    if (flow.before === null) return make("div", "tgs-sum tgs-note", `${note}: it starts here.`);
    let terms = "sum so far + this";
    if (this.story.array(flow.sent).isScalar) {
      const [a, b, sum] = [flow.before, flow.sent, flow.sum].map((index) => this.story.array(index).numbers[0]);
      const digits = digitsUntil((n) => Math.abs(rounded(a, n) + rounded(b, n) - sum) <= 1e-3 * Math.abs(sum));
      terms = `${numberText(a, digits)} ${b < 0 ? "−" : "+"} ${numberText(Math.abs(b), digits)}`;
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

  // An open step at a glance. A line of the table opens its value.
  step(phase) {
    const { actors, array, blocks, variables } = this.story;
    const line = ({ out, label }) => {
      const { low, high, norm } = array(variables[out].value);
      const grad = variables[out].grad === null ? null : array(variables[out].grad).norm;
      const cells = [low, high, norm, grad].map((n) => (n === null ? make("td", "", "none") : numberElement("td", n, 3)));
      const row = make("tr", "", make("th", "", label), cells);
      return Object.assign(row, { onclick: () => this.walk.choose(`[data-variable="${out}"]`) });
    };
    const head = make("tr", "", ["", "from", "to", "norm", "gradient"].map((title) => make("th", "", title)));
    const table = make("table", "", make("thead", "", head), make("tbody", "", actors.map(line)));
    this.show(
      this.heading(phase, actors[0]),
      make("div", "tgs-equation", `The step ${blocks[0].title}`),
      this.story.trouble ? this.troubleNote(true) : null,
      make("div", "tgs-section tgs-whole tgs-glance", table),
    );
  }

  // For a step that the page cannot open.
  missingStep(time) {
    this.inspect("step", make("div", "tgs-equation", `The step t = ${time}`),
      make("p", "", "The steps of this loop differ too much, or are too large, for the page to hold them all. ",
        `To see this one, draw again with steps=[${time}].`));
  }

  inspect(title, ...children) {
    const close = () => this.walk.choose(null);
    const heading = make("div", "tgs-heading", make("span", "tgs-phase", title), button("Close", close));
    this.show(heading, ...children);
  }

  // A clicked variable. `reader` stands in for the line that made a leaf.
  variable(index) {
    const { actors, array, variables } = this.story;
    const variable = variables[index];
    const reader = actors.find((actor) => actor.inputs?.some((input) => input.variable === index));
    const maker = actors[variable.maker];
    const source = maker?.formula ? maker : reader;
    const { shape } = array(variable.value);
    const facts = [variable.path, shapeWords(shape), variable.dtype];
    const none = variable.needsGrad ? "No gradient reaches it." : "It needs no gradient.";
    const gradient = variable.grad === null
      ? make("p", "", none)
      : this.value(this.derivative(variable.name), variable.grad, "gradient");
    this.inspect(
      { named: "value", plain: "value" }[variable.kind] ?? variable.kind,
      make("div", "tgs-equation", variable.name, maker?.formula ? ` = ${maker.formula}` : null),
      make("div", "tgs-note", facts.filter((fact) => fact && fact !== variable.name).join(" · ")),
      this.section("Value", this.value(variable.name, variable.value, "value", variable.digits)),
      this.section(variable.uses > 1 ? `Gradient, summed over ${variable.uses} uses` : "Gradient", gradient),
      source ? this.sourceLine(source) : null,
    );
  }

  // A clicked function or fold, with buttons that take the walk there.
  actor(index) {
    const actor = this.story.actors[index];
    const buttons = make("p", "tgs-group",
      button("Go to its forward", () => this.walk.visit(index, false)),
      button("Go to its backward", () => this.walk.visit(index, true)));
    if (actor.steps) return this.inspect("fold", this.foldNote(actor), buttons);
    const { value, grad, dtype, digits } = this.story.variables[actor.out];
    const { shape } = this.story.array(value);
    this.inspect(
      "function",
      this.equation(actor),
      make("div", "tgs-note", `${actor.name} · ${shapeWords(shape)} · ${dtype}`),
      buttons,
      this.section("Result", this.value(actor.label, value, "value", digits)),
      grad === null ? null : this.section("Gradient", this.value(this.derivative(actor.label), grad, "gradient")),
      this.sourceLine(actor),
      this.ruleSource(actor, true),
    );
  }
}
