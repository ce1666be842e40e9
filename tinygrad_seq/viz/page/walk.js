// The walk: the start, each actor forward, the seed, each actor backward, and the end.

const PLAY_INTERVAL = 900; // milliseconds
const KEYS = {
  ArrowRight: "next", ArrowLeft: "back", PageDown: "next", PageUp: "back", // a slide clicker's keys
  ShiftArrowRight: "later", ShiftArrowLeft: "earlier", Home: "start", End: "end",
  " ": "play", b: "backward", "+": "zoomIn", "=": "zoomIn", "-": "zoomOut", 0: "fit", Escape: "close",
};

class Walk {
  constructor(root) {
    const find = (selector) => root.querySelector(selector);
    const all = (selector) => [...find(".scene").querySelectorAll(selector)];
    this.root = root;
    this.story = JSON.parse(find("script").textContent);
    this.count = this.story.actors.length;
    this.seed = this.count + 1;
    this.last = 2 * this.count + 2;
    this.slider = Object.assign(find("input"), { max: this.last });
    this.menu = find("select");
    this.variables = all("[data-variable]");
    this.actors = all("[data-actor]").sort((a, b) => a.dataset.actor - b.dataset.actor);
    this.edges = all(".edge").map((edge) => [edge, parseNumbers(edge.dataset.actors)]);
    this.following = true;

    root.classList.add("tgs-live");
    const { width, height } = find(".scene").viewBox.baseVal;
    root.style.setProperty("--scene-height", `${1.08 * height}px`);
    root.classList.toggle("tgs-wide", height < 0.33 * width && height < 340);
    this.panel = new Panel(find(".tgs-panel"), this.story);
    this.camera = new Camera(find(".tgs-stage"), find(".scene"), (target) => this.inspect(target));
    this.listStops();
    this.listen();
    this.go(0);
  }

  positionOf(actor, backward) {
    return backward ? this.last - 1 - actor : actor + 1;
  }

  // The places where the walk enters a time step, or leaves a loop.
  listStops() {
    const { actors, blocks } = this.story;
    this.stops = [0, this.seed, this.last];
    const group = (label, backward) => {
      const options = [];
      for (const index of backward ? [...actors.keys()].reverse() : actors.keys()) {
        const { block } = actors[index];
        if (actors[backward ? index + 1 : index - 1]?.block === block) continue;
        const { title, layer } = blocks[block];
        const position = this.positionOf(index, backward);
        this.stops.push(position);
        if (title) options.push(new Option(layer ? `${title} · ${layer}` : title, position));
      }
      return Object.assign(make("optgroup", "", options), { label });
    };
    this.menu.append(new Option("Time step", ""), group("Forward", false), group("Backward", true));
    this.menu.options[0].disabled = true;
    this.stops.sort((a, b) => a - b);
    if (!blocks.some((block) => block.title)) this.menu.parentElement.remove();
  }

  listen() {
    const { root, camera } = this;
    const goes = (position) => () => this.stopAt(position() ?? this.position);
    const actions = {
      start: goes(() => 0),
      back: goes(() => this.position - 1),
      next: goes(() => this.position + 1),
      earlier: goes(() => this.stops.findLast((stop) => stop < this.position)),
      later: goes(() => this.stops.find((stop) => stop > this.position)),
      backward: goes(() => this.seed),
      end: goes(() => this.last),
      play: () => this.play(!this.timer),
      close: () => this.inspect(null),
      zoomIn: () => camera.zoom(1.3),
      zoomOut: () => camera.zoom(1 / 1.3),
      fit: () => {
        camera.chosenScale = null;
        camera.fit();
      },
      follow: () => {
        this.following = !this.following;
        root.querySelector("[data-do=follow]").setAttribute("aria-pressed", this.following);
        this.go(this.position);
      },
    };
    root.addEventListener("click", (event) => {
      actions[event.target.closest("[data-do]")?.dataset.do]?.();
      // A notebook takes the focus for its cell, and the keys would go there.
      if (!root.contains(document.activeElement)) root.focus({ preventScroll: true });
    });
    this.slider.addEventListener("input", () => this.stopAt(Number(this.slider.value)));
    this.menu.addEventListener("change", () => this.stopAt(Number(this.menu.value)));

    // Alone on a page, we get every key. Among other outputs, only those typed in this one.
    (root.closest(".tgs-alone") ? document : root).addEventListener("keydown", (event) => {
      const action = KEYS[(event.shiftKey ? "Shift" : "") + event.key] ?? KEYS[event.key];
      const presses = event.key === " " && event.target.closest?.("button, select, summary");
      if (!action || presses || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      event.stopPropagation();
      actions[action]();
    });
  }

  play(on) {
    clearInterval(this.timer);
    this.timer = null;
    this.root.querySelector("[data-do=play]").textContent = on ? "Pause" : "Play";
    if (!on) return;
    const advance = () => {
      this.go(this.position === this.last ? 0 : this.position + 1);
      if (this.position === this.last || !this.root.isConnected) this.play(false);
    };
    this.timer = setInterval(advance, PLAY_INTERVAL);
    advance();
  }

  stopAt(position) {
    this.play(false);
    this.go(position);
  }

  go(wanted) {
    const position = (this.position = Math.min(Math.max(wanted, 0), this.last));
    this.backward = position >= this.seed;
    // -1 at the start and the end, and one past the last actor at the seed.
    this.current = this.backward ? this.last - 1 - position : position - 1;
    this.root.dataset.phase = position === 0 ? "start" : this.backward ? "backward" : "forward";
    this.slider.value = position;
    this.root.querySelector(".tgs-count").textContent = `${position} / ${this.last}`;
    this.menu.value = this.stops.findLast((stop) => stop <= position);
    if (this.menu.selectedIndex < 0) this.menu.selectedIndex = 0;

    const lit = this.paint();
    this.inspect(null);
    if (!this.following) return;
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
        const sum = story.arrays[sums.get(index)];
        gradient.textContent = sum ? `grad ${numberText(parseNumbers(sum.numbers)[0])}` : "";
      }
      return element.classList.contains("lit");
    });
  }

  // Describe the clicked node, or else the walk's current step.
  inspect(target) {
    const { panel, story, position } = this;
    const node = target?.closest("[data-variable], [data-actor]");
    const { variable, actor } = node?.dataset ?? {};
    for (const element of [...this.variables, ...this.actors]) {
      const copy = variable !== undefined && element.dataset.variable === variable;
      element.classList.toggle("chosen", element === node || copy);
    }
    const close = () => this.inspect(null);
    const visit = (index, backward) => this.stopAt(this.positionOf(index, backward));
    if (node) this.play(false);
    if (variable !== undefined) panel.variable(Number(variable), close);
    else if (actor !== undefined) panel.actor(Number(actor), close, visit);
    else if (position === 0) panel.start(visit);
    else if (position === this.seed) panel.seed();
    else if (position === this.last) panel.end();
    else if (this.backward) panel.backward(story.actors[this.current]);
    else panel.forward(story.actors[this.current]);
  }
}

// Every output carries this script, and whichever runs first starts those that are waiting.
for (const root of document.querySelectorAll(".tgs-walk:not(.tgs-live)")) new Walk(root);
