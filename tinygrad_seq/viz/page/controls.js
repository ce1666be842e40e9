// The buttons, the slider, the menu and the keys.

const PLAY_INTERVAL = 900; // milliseconds
const KEYS = {
  ArrowRight: "next", ArrowLeft: "back", PageDown: "next", PageUp: "back", // a slide clicker's keys
  ShiftArrowRight: "later", ShiftArrowLeft: "earlier", Home: "start", End: "end", " ": "play", b: "backward",
  "+": "zoomIn", "Shift+": "zoomIn", "=": "zoomIn", "-": "zoomOut", 0: "fit", Shift0: "fit", Escape: "close",
};

class Controls {
  constructor(root) {
    root.classList.add("tgs-live");
    this.root = root;
    this.slider = root.querySelector("input");
    this.menu = root.querySelector("select");
    this.walk = new Walk(root, () => this.update());
    this.listStops();
    this.listen(this.actions());
    this.walk.go(0);
  }

  // The places where the walk through the whole graph enters a time step, or leaves a loop.
  listStops() {
    const { walk } = this;
    const { actors, blocks } = walk.graph;
    this.stops = [0, walk.seed, walk.last];
    const group = (label, backward) => {
      const options = [];
      for (const index of backward ? [...actors.keys()].reverse() : actors.keys()) {
        const { block } = actors[index];
        if (actors[backward ? index + 1 : index - 1]?.block === block) continue;
        const { title, layer } = blocks[block];
        const position = walk.positionOf(index, backward);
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

  update() {
    const { position, last, story, chosen } = this.walk;
    Object.assign(this.slider, { max: last, value: position });
    this.root.querySelector(".tgs-count").textContent = `${position} / ${last}`;
    this.menu.options[0].text = story.step ? story.blocks[0].title : "Time step";
    this.menu.value = story.step ? "" : this.stops.findLast((stop) => stop <= position);
    if (this.menu.selectedIndex < 0) this.menu.selectedIndex = 0;
    if (chosen) this.play(false);
  }

  // What each button and key does. One that returns false had nothing to do.
  actions() {
    const { walk } = this;
    const { camera, timeline } = walk;
    const goes = (position) => () => this.stopAt(position());
    return {
      start: goes(() => 0),
      back: goes(() => walk.position - 1),
      next: goes(() => walk.position + 1),
      earlier: () => this.changeStep(-1),
      later: () => this.changeStep(1),
      backward: goes(() => walk.seed),
      end: goes(() => walk.last),
      play: () => this.play(!this.timer),
      close: () => {
        if (walk.chosen) walk.choose(null);
        else if (walk.story.step) walk.closeStep();
        else if (timeline.index !== null) timeline.show(null);
        else return false;
      },
      closeStep: () => walk.closeStep(),
      closeTimeline: () => {
        walk.closeStep();
        timeline.show(null);
      },
      zoomIn: () => camera.zoom(1.3),
      zoomOut: () => camera.zoom(1 / 1.3),
      fit: () => {
        camera.chosenScale = null;
        camera.fit();
      },
      follow: () => {
        walk.following = !walk.following;
        this.root.querySelector("[data-do=follow]").setAttribute("aria-pressed", walk.following);
        walk.go(walk.position);
      },
    };
  }

  listen(actions) {
    const { root, walk } = this;
    root.addEventListener("click", (event) => {
      actions[event.target.closest("[data-do]")?.dataset.do]?.();
      // A button that kept the focus would take the space bar, and a notebook's cell every key.
      const wasPointed = event.detail > 0 && !event.target.closest("select");
      if (wasPointed || !root.contains(document.activeElement)) root.focus({ preventScroll: true });
    });
    this.slider.addEventListener("input", () => this.stopAt(Number(this.slider.value)));
    this.menu.addEventListener("change", () => {
      const position = Number(this.menu.value);
      walk.closeStep();
      this.stopAt(position);
    });

    // Alone on a page, we get every key. Among other outputs, only those typed in this one.
    (root.closest(".tgs-alone") ? document : root).addEventListener("keydown", (event) => {
      const action = KEYS[(event.shiftKey ? "Shift" : "") + event.key];
      const presses = event.key === " " && event.target.closest?.("button, select, summary");
      if (!action || presses || event.ctrlKey || event.metaKey || event.altKey) return;
      if (actions[action]() === false) return;
      event.preventDefault();
      event.stopPropagation();
    });
  }

  changeStep(direction) {
    const { story, graph, position } = this.walk;
    if (!story.step) {
      const stop = direction > 0 ? this.stops.find((each) => each > position) : this.stops.findLast((each) => each < position);
      return this.stopAt(stop ?? position);
    }
    const { loop, time } = story.step;
    const { steps } = graph.loops[loop];
    this.walk.openStep(loop, steps[steps.indexOf(time) + direction] ?? time);
  }

  play(on) {
    const { walk } = this;
    clearInterval(this.timer);
    this.timer = null;
    this.root.querySelector("[data-do=play]").textContent = on ? "Pause" : "Play";
    if (!on) return;
    const advance = () => {
      walk.go(walk.position === walk.last ? 0 : walk.position + 1);
      if (walk.position === walk.last || !this.root.isConnected) this.play(false);
    };
    this.timer = setInterval(advance, PLAY_INTERVAL);
    advance();
  }

  stopAt(position) {
    this.play(false);
    this.walk.go(position);
  }
}

// Start the output that carries this script. A notebook may run the script elsewhere, so the output
// is found by a mark. Copies of it have the same one, but an untrusted copy has lost its story.
function start(mark) {
  const waiting = `.tgs-walk[data-mark="${mark}"]:not(.tgs-live):has(> script)`;
  for (const root of document.querySelectorAll(waiting)) new Controls(root);
}
