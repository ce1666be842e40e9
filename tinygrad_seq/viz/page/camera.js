// Pan and zoom: which part of the scene the stage shows.

const LEGIBLE = 0.45; // of the readable scale

class Camera {
  constructor(stage, onClick) {
    this.stage = stage;
    this.listen(onClick);
    new ResizeObserver(() => this.reframe()).observe(stage);
  }

  // Put `scene` on the stage. If it is there already, the view stays.
  show(scene) {
    if (scene === this.scene) return;
    this.stage.replaceChildren((this.scene = scene));
    const [width, height] = ["width", "height"].map((side) => Number(scene.getAttribute(side)));
    this.whole = { x: 0, y: 0, width, height };
    this.view = this.goal = { x: width / 2, y: height / 2, scale: 1 };
    this.chosenScale = null; // once the user has zoomed, following keeps their scale
    this.overview(false); // which also sets `reframe`: how to keep the view if the stage changes size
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
      const scale = clamp(across, LEGIBLE * this.readable(), this.readable());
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
      return clamp(wanted, span / 2, whole - span / 2);
    };
    const x = along(this.goal.x, box.x, box.width, width, this.whole.width);
    const y = along(this.goal.y, box.y, box.height, height, this.whole.height);
    this.move({ x, y, scale }, true);
  }

  // Zoom about a point, given in pixels from the stage's centre.
  zoom(factor, dx = 0, dy = 0) {
    const { x, y, scale } = this.goal;
    const least = Math.min(this.scaleFor(this.whole) / 2, 0.5);
    this.chosenScale = clamp(scale * factor, least, 6);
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

  // Where an event happened, in pixels from the stage's centre.
  placeOf(event) {
    const { left, top, width, height } = this.stage.getBoundingClientRect();
    return { x: event.clientX - left - width / 2, y: event.clientY - top - height / 2 };
  }

  // Keep the scene under the fingers, as one of them moves. `other` is the second of a pinch.
  drag(from, to, other) {
    if (other) {
      const apart = (finger) => Math.max(1, Math.hypot(finger.x - other.x, finger.y - other.y));
      this.zoom(apart(to) / apart(from), (from.x + other.x) / 2, (from.y + other.y) / 2);
    }
    const { x, y, scale } = this.view;
    const share = (other ? 0.5 : 1) / scale;
    this.move({ x: x - (to.x - from.x) * share, y: y - (to.y - from.y) * share, scale });
  }

  listen(onClick) {
    const { stage } = this;
    const fingers = new Map();
    let pressed = null; // what a click would be on, until the press becomes a drag or a pinch
    stage.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      fingers.set(event.pointerId, this.placeOf(event));
      pressed = fingers.size === 1 ? event.target : null;
      stage.setPointerCapture(event.pointerId);
    });
    stage.addEventListener("pointermove", (event) => {
      const [from, to] = [fingers.get(event.pointerId), this.placeOf(event)];
      if (!from || (pressed && Math.hypot(to.x - from.x, to.y - from.y) <= 4)) return;
      pressed = null;
      this.drag(from, to, [...fingers.values()].find((finger) => finger !== from));
      fingers.set(event.pointerId, to);
    });
    stage.addEventListener("pointerup", (event) => {
      if (fingers.delete(event.pointerId) && pressed) onClick(pressed);
    });
    stage.addEventListener("pointercancel", (event) => fingers.delete(event.pointerId));
    const onWheel = (event) => {
      // In a notebook, the plain wheel belongs to the notebook.
      if (!event.ctrlKey && !event.metaKey && !stage.closest(".tgs-alone")) return;
      event.preventDefault();
      const { x, y } = this.placeOf(event);
      this.zoom(Math.exp(-clamp(event.deltaY, -25, 25) / 120), x, y);
    };
    stage.addEventListener("wheel", onWheel, { passive: false });
  }
}
