// The walk: the start, each actor forward, the seed, each actor backward, and the end.
// It goes through the whole graph, or through one step that was opened from a timeline.

class Walk {
  // `onChange` is called whenever there is something new to see.
  constructor(root, onChange) {
    const find = (selector) => root.querySelector(selector);
    Object.assign(this, { root, onChange, following: true });
    this.graph = JSON.parse(find("script").textContent);
    this.graph.array = arraysOf(this.graph);
    this.scene = find(".scene");
    this.stepScenes = [...find("template").content.children].map((scene) => document.importNode(scene, true));

    const { width, height } = this.scene.viewBox.baseVal;
    root.style.setProperty("--scene-height", `${1.08 * height}px`);
    this.isWide = height < 0.33 * width && height < 340;
    this.panel = new Panel(find(".tgs-panel"), this);
    this.camera = new Camera(find(".tgs-stage"), (target) => this.click(target));
    this.timeline = new Timeline(find(".tgs-timeline"), this.graph, (loop, time) => this.openStep(loop, time));
    this.enter(this.graph, this.scene);
  }

  enter(story, scene) {
    const all = (selector) => [...scene.querySelectorAll(selector)];
    this.story = story;
    this.count = story.actors.length;
    this.seed = this.count + 1;
    this.last = 2 * this.count + 2;
    this.variables = all("[data-variable]");
    this.actors = all("[data-actor]").sort((a, b) => a.dataset.actor - b.dataset.actor);
    this.edges = all(".edge").map((edge) => [edge, edge.dataset.actors.split(" ").map(Number)]);
    this.root.classList.toggle("tgs-wide", this.isWide && !story.step);
    this.root.classList.toggle("tgs-in-step", Boolean(story.step));
    this.camera.show(scene);
  }

  positionOf(actor, backward) {
    return backward ? this.last - 1 - actor : actor + 1;
  }

  visit(actor, backward) {
    this.go(this.positionOf(actor, backward));
  }

  visitTrouble() {
    const { step, backward } = this.graph.trouble;
    if (step && this.graph.actors[this.graph.trouble.actor].steps) this.openStep(step.loop, step.time);
    this.visit(this.story.trouble.actor, backward);
  }

  showTimeline(fold) {
    this.timeline.show(this.graph.blocks[fold.block].loop);
    this.timeline.element.scrollIntoView({ block: "nearest" });
  }

  // A step opens at its end, where every gradient shows. From one step to another like it, the
  // place in the walk and the clicked node stay, so that they can be followed through time.
  openStep(loop, time) {
    const opened = openedStep(this.graph, this.stepScenes, loop, time);
    if (!opened) return this.panel.missingStep(time);
    const { story, count, position, chosen } = this;
    if (!story.step) this.positionInGraph = position;
    this.timeline.show(loop, time);
    const isSameScene = opened.scene === this.camera.scene;
    this.enter(opened.story, opened.scene);
    if (story.step && this.count === count) this.go(position, chosen, !isSameScene);
    else this.go(this.last);
  }

  closeStep() {
    if (!this.story.step) return;
    this.timeline.show(this.story.step.loop);
    this.enter(this.graph, this.scene);
    this.go(this.positionInGraph);
  }

  go(wanted, chosen = null, reframe = true) {
    const position = (this.position = clamp(wanted, 0, this.last));
    this.backward = position >= this.seed;
    // -1 at the start and the end, and one past the last actor at the seed.
    this.current = this.backward ? this.last - 1 - position : position - 1;
    this.root.dataset.phase = position === 0 ? "start" : this.backward ? "backward" : "forward";

    const lit = this.paint();
    this.choose(chosen);
    if (!this.following || !reframe) return;
    const active = this.actors[this.current] ?? lit[0];
    if (active) this.camera.follow(active, lit);
    else this.camera.overview();
  }

  // Mark what has happened, what is happening and what is to come. Return the variables in play.
  paint() {
    const { story, current, backward } = this;
    const actor = story.actors[current];
    const ahead = (index) => this.position > 0 && !backward && index > current;
    const mark = (element, states) => {
      for (const [name, on] of Object.entries(states)) element.classList.toggle(name, on);
    };
    this.actors.forEach((element, index) => {
      mark(element, { active: index === current, ahead: ahead(index), reached: backward && index >= current });
    });
    for (const [edge, actors] of this.edges) {
      const active = actors.includes(current);
      mark(edge, { active, ahead: ahead(actors[0]), reached: backward && actors[0] >= current });
    }

    const sums = new Map(backward ? [[story.root, story.variables[story.root].grad]] : []);
    for (let index = this.count - 1; backward && index >= Math.max(current, 0); index--) {
      for (const flow of story.actors[index].flows) sums.set(flow.variable, flow.sum);
    }
    const involved = new Set(this.position === this.seed ? [story.root] : [actor?.out]);
    for (const input of actor?.inputs ?? []) involved.add(input.variable);
    // A weight has a copy in every step. Only this step's takes part.
    const tile = this.actors[current]?.parentElement;

    return this.variables.filter((element) => {
      const index = Number(element.dataset.variable);
      const { maker } = story.variables[index];
      const here = maker !== null || !tile || element.parentElement === tile;
      mark(element, { lit: involved.has(index) && here, ahead: maker !== null && ahead(maker) });
      const gradient = element.querySelector(".gradient");
      if (gradient) {
        const sum = sums.get(index) ?? null;
        gradient.textContent = sum === null ? "" : `grad ${numberText(story.array(sum).numbers[0])}`;
      }
      return element.classList.contains("lit");
    });
  }

  click(target) {
    const { variable, actor } = target.closest("[data-variable], [data-actor]")?.dataset ?? {};
    this.choose(variable ? `[data-variable="${variable}"]` : actor ? `[data-actor="${actor}"]` : null);
    if (this.story.actors[actor]?.steps) this.showTimeline(this.story.actors[actor]);
  }

  // Describe the node that `selector` finds, with its copies, or else the walk's current place.
  choose(selector) {
    const { panel, story, position } = this;
    for (const element of [...this.variables, ...this.actors]) {
      element.classList.toggle("chosen", selector !== null && element.matches(selector));
    }
    const node = this.camera.scene.querySelector(".chosen");
    this.chosen = node ? selector : null;
    const hadFocus = panel.element.contains(document.activeElement);
    panel.choices.clear(Boolean(node));

    if (node?.dataset.variable) panel.variable(Number(node.dataset.variable));
    else if (node) panel.actor(Number(node.dataset.actor));
    else if (story.actors[this.current]) panel[this.backward ? "backward" : "forward"](story.actors[this.current]);
    else if (story.step) panel.step(position === 0 ? "start" : position === this.seed ? "backward" : "done");
    else if (position === 0) panel.start();
    else if (position === this.seed) panel.seed();
    else panel.end();
    if (hadFocus) this.root.focus({ preventScroll: true });
    this.onChange();
  }
}
