// Numbers and arrays as elements. Text only ever enters the page as text, never as markup.

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.flat().filter((child) => child !== null && child !== false));
  return element;
}

const SPECIAL = { inf: Infinity, "-inf": -Infinity };
const parseNumbers = (text) => (text ? text.split(" ").map((w) => SPECIAL[w] ?? Number(w)) : []);
const isScalar = (array) => array.shape.every((size) => size === 1);
const shapeText = (shape) => (shape.length > 1 ? shape.join("×") : `(${shape.map((n) => n + ",")})`);
const shapeWords = (shape) => (shape.length ? `shape ${shapeText(shape)}` : "scalar");

function numberText(value, digits = 4) {
  if (Number.isNaN(value)) return "NaN";
  const size = Math.abs(value);
  let text = "∞";
  if (size < Infinity) {
    const plain = size === 0 || (size >= 1e-4 && size < 10 ** Math.max(digits, 4));
    text = plain
      ? String(Number.isInteger(size) ? size : Number(size.toPrecision(digits)))
      : size.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  }
  return ((value < 0 ? "-" : "") + text).replaceAll("-", "−");
}

function numberElement(tag, value, digits) {
  const element = make(tag, Number.isFinite(value) ? "tgs-number" : "tgs-number tgs-nan");
  element.textContent = numberText(value, digits);
  element.title = String(value);
  return element;
}

// Blue below zero and orange above, over the theme's own background.
function shade(share, strength) {
  if (Number.isNaN(share)) return "#d0104c";
  return `rgba(${share < 0 ? "47,127,224" : "238,122,26"},${strength * Math.abs(share)})`;
}

const largest = (numbers) => Math.max(0, ...numbers.filter(Number.isFinite).map(Math.abs));

function numberTable(rows) {
  const peak = largest(rows.flat()) || 1;
  const cell = (value) => {
    const element = numberElement("td", value, 4);
    if (Number.isFinite(value)) element.style.background = shade(value / peak, 0.4);
    return element;
  };
  const body = make("tbody", "", rows.map((row) => make("tr", "", row.map(cell))));
  return make("div", "tgs-table", make("table", "", body));
}

function heatMap(shares, columns) {
  const canvas = make("canvas", "tgs-map");
  const rows = shares.length / columns;
  Object.assign(canvas, { width: columns, height: rows });
  const side = Math.min(14, 288 / columns);
  canvas.style.width = `${columns * side}px`;
  canvas.style.height = `${Math.max(10, Math.min(rows * side, 72))}px`;
  const context = canvas.getContext("2d");
  shares.forEach((share, index) => {
    context.fillStyle = shade(share, 1);
    context.fillRect(index % columns, Math.floor(index / columns), 1, 1);
  });
  return canvas;
}

function statistics(array) {
  if (array.statistics) return parseNumbers(array.statistics);
  const numbers = parseNumbers(array.numbers);
  return [Math.min(...numbers), Math.max(...numbers), Math.hypot(...numbers)];
}

// A number, a table of numbers, or a heat map with the numbers behind a click.
function arrayView(array) {
  if (isScalar(array)) return numberElement("span", parseNumbers(array.numbers)[0]);
  if (array.shape.includes(0)) return make("span", "tgs-note", `empty, ${shapeText(array.shape)}`);

  let rows, map, caption;
  if (array.shades) {
    const bytes = Int8Array.from(atob(array.shades), (letter) => letter.charCodeAt(0));
    map = heatMap(Array.from(bytes, (byte) => (byte === -128 ? NaN : byte / 127)), array.columns);
    rows = array.corner.map(parseNumbers);
    caption = "First rows and columns";
  } else {
    const numbers = parseNumbers(array.numbers);
    const columns = array.shape.at(-1);
    const count = numbers.length / columns;
    rows = Array.from({ length: count }, (_, n) => numbers.slice(n * columns, (n + 1) * columns));
    if (columns <= 4 && count <= 4) return make("div", "tgs-array", numberTable(rows));
    const peak = largest(numbers) || 1;
    map = heatMap(numbers.map((value) => (Number.isFinite(value) ? value / peak : NaN)), columns);
    caption = "Numbers";
  }
  const [low, high, norm] = statistics(array).map((value) => numberElement("span", value, 3));
  const facts = [`${shapeText(array.shape)} · from `, low, " to ", high, " · norm ", norm];
  const summary = make("summary", "tgs-note", facts);
  summary.title = caption;
  const note = array.shades ? make("div", "tgs-note", caption) : null;
  return make("div", "tgs-array", map, make("details", "", summary, note, numberTable(rows)));
}
