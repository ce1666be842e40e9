// Pan and zoom: which part of the scene the stage shows.

const LEGIBLE = 0.45; // of the readable scale

class Camera {
  constructor(stage, scene, onClick) {
    this.stage = stage;
    this.scene = scene;
    const { width, height } = scene.viewBox.baseVal;
    this.whole = { x: 0, y: 0, width, height };
    this.view = this.goal = { x: width / 2, y: height / 2, scale: 1 };
    this.chosenScale = null; // once the user has zoomed, following keeps their scale
    this.reframe = () => this.fit(false); // how to keep the view when the stage changes size
    this.listen(onClick);
    new ResizeObserver(() => this.reframe()).observe(stage);
  }

  // The scale at which the picture's 12-pixel labels are nearly as large as the panel's text.
  readable() {
    return parseFloat(getComputedStyle(this.stage).fontSize) / 13;
  }

  scaleFor(box) {
    return Math.min(this.stage.clientWidth / box.width, this.stage.clientHeight / box.height);
  }

  fit(glide = true) {
    const { width, height } = this.whole;
    this.move({ x: width / 2, y: height / 2, scale: Math.min(this.scaleFor(this.whole), 1.6 * this.readable()) }, glide);
    this.reframe = () => this.fit(false);
  }

  // The whole graph if its labels can be made out, and otherwise its top left corner.
  overview(glide = true) {
    const { width, height } = this.whole;
    if (this.scaleFor(this.whole) >= LEGIBLE * this.readable()) this.fit(glide);
    else {
      const across = this.stage.clientWidth / width;
      const scale = Math.min(Math.max(across, LEGIBLE * this.readable()), this.readable());
      const corner = (span, whole) => Math.min(whole, span) / 2;
      const [x, y] = [corner(this.stage.clientWidth / scale, width), corner(this.stage.clientHeight / scale, height)];
      this.move({ x, y, scale }, glide);
    }
    this.reframe = () => this.overview(false);
  }

  // The box around some elements, in the scene's coordinates.
  bounds(elements) {
    const stage = this.stage.getBoundingClientRect();
    const boxes = elements.map((element) => element.getBoundingClientRect());
    const edge = (pick, side) => pick(...boxes.map((box) => box[side]));
    const [left, top] = [edge(Math.min, "left"), edge(Math.min, "top")];
    const { x, y, scale } = this.view;
    return {
      x: x + (left - stage.left - stage.width / 2) / scale,
      y: y + (top - stage.top - stage.height / 2) / scale,
      width: (edge(Math.max, "right") - left) / scale,
      height: (edge(Math.max, "bottom") - top) / scale,
    };
  }

  // Bring `active` into view, with `around` if that fits. Move no more than it takes.
  follow(active, around) {
    if (this.chosenScale === null && this.scaleFor(this.whole) >= 0.7 * this.readable()) return this.fit();
    const scale = this.chosenScale ?? this.readable();
    const [width, height] = [this.stage.clientWidth / scale, this.stage.clientHeight / scale];
    let box = this.bounds([active, ...around]);
    if (box.width > 0.9 * width || box.height > 0.9 * height) box = this.bounds([active]);
    const along = (centre, start, length, span, whole) => {
      if (whole <= span) return whole / 2;
      const slack = Math.max(0, (span - length) / 2 - 0.18 * span);
      const middle = start + length / 2;
      const wanted = Math.abs(centre - middle) <= slack && scale === this.goal.scale ? centre : middle;
      return Math.min(Math.max(wanted, span / 2), whole - span / 2);
    };
    const x = along(this.goal.x, box.x, box.width, width, this.whole.width);
    const y = along(this.goal.y, box.y, box.height, height, this.whole.height);
    this.move({ x, y, scale }, true);
  }

  // Zoom about a point, given in pixels from the stage's centre.
  zoom(factor, dx = 0, dy = 0) {
    const { x, y, scale } = this.goal;
    const least = Math.min(this.scaleFor(this.whole) / 2, 0.5);
    this.chosenScale = Math.min(Math.max(scale * factor, least), 6);
    const shift = 1 / scale - 1 / this.chosenScale;
    this.move({ x: x + dx * shift, y: y + dy * shift, scale: this.chosenScale });
  }

  move(goal, glide = false) {
    if (!(goal.scale > 0)) return; // a notebook lays out hidden outputs with no size
    const [from, began] = [this.view, performance.now()];
    const duration = glide && !matchMedia("(prefers-reduced-motion)").matches ? 260 : 0;
    this.goal = goal;
    this.reframe = () => this.move(goal);
    cancelAnimationFrame(this.animation);
    const tick = () => {
      const time = duration ? Math.min((performance.now() - began) / duration, 1) : 1;
      const mix = (key) => goal[key] + (from[key] - goal[key]) * (1 - time) ** 2;
      const { x, y, scale } = (this.view = { x: mix("x"), y: mix("y"), scale: mix("scale") });
      const [width, height] = [this.stage.clientWidth / scale, this.stage.clientHeight / scale];
      this.scene.setAttribute("viewBox", `${x - width / 2} ${y - height / 2} ${width} ${height}`);
      if (time < 1) this.animation = requestAnimationFrame(tick);
    };
    tick();
  }

  listen(onClick) {
    const { scene, stage } = this;
    let grip = null;
    scene.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      grip = { x: event.clientX, y: event.clientY, view: this.view, target: event.target };
      scene.setPointerCapture(event.pointerId);
    });
    scene.addEventListener("pointermove", (event) => {
      if (!grip) return;
      const [dx, dy] = [event.clientX - grip.x, event.clientY - grip.y];
      grip.dragged ||= Math.hypot(dx, dy) > 4;
      const { x, y, scale } = grip.view;
      if (grip.dragged) this.move({ x: x - dx / scale, y: y - dy / scale, scale });
    });
    scene.addEventListener("pointerup", () => {
      if (grip && !grip.dragged) onClick(grip.target);
      grip = null;
    });
    scene.addEventListener("pointercancel", () => (grip = null));
    const onWheel = (event) => {
      // In a notebook, the plain wheel belongs to the notebook.
      if (!event.ctrlKey && !event.metaKey && !stage.closest(".tgs-alone")) return;
      event.preventDefault();
      const { left, top, width, height } = stage.getBoundingClientRect();
      const factor = Math.exp(-Math.max(-25, Math.min(25, event.deltaY)) / 120);
      this.zoom(factor, event.clientX - left - width / 2, event.clientY - top - height / 2);
    };
    stage.addEventListener("wheel", onWheel, { passive: false });
  }
}
