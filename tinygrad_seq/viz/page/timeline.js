// The timeline of a loop: the norms of its state, and of the state's gradient, at every step.

const CHART = { left: 52, right: 14, height: 54, gap: 23, axis: 18 }; // pixels
const MEASURES = { values: "state norm", grads: "gradient norm" };

class Timeline {
  constructor(element, graph, onPick) {
    Object.assign(this, { element, graph, index: null });
    this.charts = element.querySelector(".tgs-charts");
    this.reading = element.querySelector(".tgs-readout");
    this.charts.onpointermove = (event) => this.point(this.timeUnder(event));
    this.charts.onmouseleave = () => this.point(null);
    this.charts.onclick = (event) => onPick(this.index, this.timeUnder(event));
    new ResizeObserver(() => this.draw()).observe(this.charts);
  }

  // Show the loop numbered `index`, or none, with a mark at the `open` step.
  show(index, open = null) {
    Object.assign(this, { index, open, loop: this.graph.loops[index] });
    this.element.hidden = index === null;
    this.draw();
  }

  x(time) {
    const { steps } = this.loop;
    const share = (time - steps[0] + 0.5) / (steps.at(-1) - steps[0] + 1);
    return CHART.left + share * (this.charts.clientWidth - CHART.left - CHART.right);
  }

  timeUnder(event) {
    const { steps } = this.loop;
    const x = event.clientX - this.charts.getBoundingClientRect().left;
    const time = steps[0] + (x - this.x(steps[0])) / (this.x(1) - this.x(0));
    return steps.reduce((best, each) => (Math.abs(each - time) < Math.abs(best - time) ? each : best));
  }

  norms(measure) {
    return this.loop.parts.map((part) => this.graph.array(part[measure]).numbers);
  }

  draw() {
    if (this.index === null) return;
    const bottom = 2 * (CHART.gap + CHART.height);
    const cursor = (role) => makeSvg("line", { class: role, y1: 4, y2: bottom });
    this.cursors = { open: cursor("tgs-open"), pointed: cursor("tgs-pointed") };
    const charts = Object.keys(MEASURES).map((measure, n) => this.chart(measure, CHART.gap + n * (CHART.gap + CHART.height)));
    const size = { width: this.charts.clientWidth, height: bottom + CHART.axis };
    this.charts.replaceChildren(makeSvg("svg", size, charts, this.timeAxis(bottom + 13), Object.values(this.cursors)));
    this.point(null);
  }

  // On a logarithmic scale of whole decades. Zero has a line of its own below them.
  chart(measure, top) {
    const norms = this.norms(measure);
    const sizes = norms.flatMap((part) => [...part]);
    const decades = sizes.map(Math.log10).filter(Number.isFinite);
    const low = Math.floor(decades.reduce((a, b) => Math.min(a, b), decades[0] ?? 0));
    const high = Math.ceil(decades.reduce((a, b) => Math.max(a, b), low + 1));
    const span = CHART.height - (sizes.includes(0) ? 12 : 0);
    const y = (size) => top + (size ? (span * (high - Math.log10(size))) / (high - low) : CHART.height);

    const marked = decades.length ? [high, Math.round((low + high) / 2), low] : [];
    const levels = new Set(marked.map((decade) => Number(`1e${decade}`)));
    if (sizes.includes(0)) levels.add(0);
    const right = this.charts.clientWidth - CHART.right;
    const grid = [...levels].filter((size) => size < Infinity).flatMap((size) => [
      makeSvg("line", { class: "tgs-grid", x1: CHART.left, x2: right, y1: y(size), y2: y(size) }),
      makeSvg("text", { class: "tgs-level", x: CHART.left - 5, y: y(size) + 3.5 }, numberText(size)),
    ]);
    const { steps } = this.loop;
    const curves = norms.map((part, index) => {
      const to = (n) => `${Number.isFinite(part[n - 1]) ? "L" : "M"}${this.x(steps[n])} ${y(part[n])}h0`;
      const d = range(part.length).filter((n) => Number.isFinite(part[n])).map(to).join("");
      return makeSvg("path", { class: `tgs-curve tgs-part-${index}`, d });
    });
    const pitch = Math.max(1.5, this.x(1) - this.x(0));
    const bad = steps.filter((_, n) => norms.some((part) => !Number.isFinite(part[n])));
    const d = bad.map((time) => `M${this.x(time) - pitch / 2} ${top}h${pitch}v${CHART.height}h${-pitch}z`).join("");
    const title = makeSvg("text", { class: "tgs-measure", x: CHART.left, y: top - 5 }, MEASURES[measure]);
    return makeSvg("g", { "data-measure": measure }, grid, makeSvg("path", { class: "tgs-bad", d }), curves, title);
  }

  timeAxis(y) {
    const { steps } = this.loop;
    const least = Math.max(1, 56 / (this.x(1) - this.x(0)));
    const power = 10 ** Math.floor(Math.log10(least));
    const every = [1, 2, 5, 10].map((n) => n * power).find((n) => n >= least);
    const times = range(Math.floor(steps.at(-1) / every) + 1).map((n) => n * every).filter((time) => time >= steps[0]);
    return times.map((time) => makeSvg("text", { class: "tgs-tick", x: this.x(time), y }, String(time)));
  }

  // Give the numbers of the step under the pointer, or else of the open one.
  point(pointed) {
    for (const [role, time] of Object.entries({ open: this.open, pointed })) {
      const x = time === null ? -9 : this.x(time);
      for (const end of ["x1", "x2"]) this.cursors[role].setAttribute(end, x);
    }
    const time = pointed ?? this.open;
    const index = this.loop.steps.indexOf(time);
    const [values, grads] = Object.keys(MEASURES).map((measure) => this.norms(measure));
    const parts = this.loop.parts.map(({ name }, n) => make("span", "",
      make("b", `tgs-part-${n}`, name),
      time === null ? null : [" norm ", numberElement("span", values[n][index]), ", gradient ", numberElement("span", grads[n][index])]));
    const lead = time === null ? ["Click a step to open it", this.loop.title].filter(Boolean).join(" · ") : `t = ${time}`;
    this.reading.replaceChildren(make("b", "", lead), ...parts);
  }
}
