// An array on the page: a heat map of all of it, and a table of the numbers of one row.

const PER_LINE = 4; // numbers
const FEW = 16; // an array of up to so many numbers is only a table
const ROOM = 32; // a row of up to so many shows without a click
const MOST_LISTED = 512;
const MAP_WIDTH = 288; // pixels
const MAP_HEIGHT = 96;

// Where a number lies in its array's range, from −1 to 1. Zero is in the middle if there are both
// signs. Otherwise the scale starts at the least in size, or a gate would be one flat colour.
function shareOf(value, { low, high }) {
  if (!Number.isFinite(value)) return Math.sign(value);
  if (low < 0 && high > 0) return value / Math.max(-low, high);
  if (low === high) return Math.sign(value) / 2;
  return (value - (low < 0 ? high : low)) / (high - low);
}

// Blue below zero and orange above, over the theme's own background.
function shade(share, strength) {
  if (Number.isNaN(share)) return "#d0104c";
  return `rgba(${share < 0 ? "47,127,224" : "238,122,26"},${strength * Math.abs(share)})`;
}

// Enough digits to tell an array's numbers apart.
function digitsFor({ low, high }, least) {
  const closeness = Math.ceil(Math.log10(Math.max(-low, high) / (high - low)));
  return Number.isFinite(closeness) ? clamp(closeness + 1, least, 7) : least;
}

function shadedNumber(tag, value, array, least = DIGITS) {
  const element = numberElement(tag, value, digitsFor(array, least));
  if (!Number.isNaN(value)) element.style.background = shade(shareOf(value, array), 0.5);
  return element;
}

// Long rows wrap, so each line starts with the index of its first number.
function numberTable(array, rows) {
  const columns = Math.min(array.columns, array.numbers.length, MOST_LISTED);
  const cell = (position) => {
    const element = array.isPadding(position)
      ? make("td", "tgs-padding", "padding")
      : shadedNumber("td", array.numbers[position], array);
    return Object.assign(element, { title: array.describe(position) });
  };
  const line = (row, column) => {
    const first = row * array.columns + column;
    const cells = range(Math.min(PER_LINE, columns - column)).map((n) => cell(first + n));
    return make("tr", "", make("th", "", `[${array.indices(first).join(",")}]`), cells);
  };
  const lines = rows.flatMap((row) => range(Math.ceil(columns / PER_LINE)).map((n) => line(row, n * PER_LINE)));
  const rest = columns < array.columns && make("div", "tgs-note", `and ${array.columns - columns} more in this row`);
  return make("div", "tgs-table", make("table", "", make("tbody", "", lines)), rest);
}

function heatMap(array) {
  const { cells, columns, patch } = array.map;
  const rows = cells.length / columns;
  const [width, height] = [Math.min(columns, MAP_WIDTH), Math.min(rows, MAP_HEIGHT)];
  // Of the cells that share a pixel the strongest shows, so that a lone spike or NaN is not lost.
  const shares = Array(width * height).fill(null);
  cells.forEach((value, index) => {
    const [row, column] = [Math.floor(index / columns), index % columns];
    if (patch[0] === 1 && array.isPadding(row * array.columns + column * patch[1])) return;
    const pixel = Math.floor((row * height) / rows) * width + Math.floor((column * width) / columns);
    const share = shareOf(value, array);
    if (!Number.isNaN(shares[pixel]) && !(Math.abs(share) < Math.abs(shares[pixel]))) shares[pixel] = share;
  });
  const canvas = Object.assign(make("canvas"), { width, height });
  const context = canvas.getContext("2d");
  shares.forEach((share, pixel) => {
    context.fillStyle = share === null ? "rgba(128,136,148,0.55)" : shade(share, 1);
    context.fillRect(pixel % width, Math.floor(pixel / width), 1, 1);
  });
  const side = Math.min(14, MAP_WIDTH / width);
  canvas.style.width = `${width * side}px`;
  canvas.style.height = `${clamp(height * Math.max(side, 6), 12, MAP_HEIGHT)}px`;
  return canvas;
}

// What a heat map holds at a row and a column of its array.
function pointedAt(array, row, column) {
  const position = row * array.columns + column;
  if (position < array.numbers.length || array.isPadding(position)) return array.describe(position);
  const { cells, columns, patch } = array.map;
  const cell = cells[Math.floor(row / patch[0]) * columns + Math.floor(column / patch[1])];
  return `largest near [${array.indices(position).join(", ")}] ≈ ${numberText(cell, 2)}`;
}

function factsOf(array) {
  const [low, high] = [array.low, array.high].map((value) => shadedNumber("span", value, array, 3));
  const span = Number.isNaN(array.low) ? [] : [" · from ", low, " to ", high];
  return make("div", "tgs-note tgs-facts", shapeText(array.shape), span, " · norm ", numberElement("span", array.norm, 3));
}

// The rows around `row`, for a menu.
function rowOptions(array, row) {
  const name = (each) => {
    const first = each * array.columns;
    const isPadding = array.isPadding(first) && array.isPadding(first + array.columns - 1);
    return `row ${array.indices(first).slice(0, -1).join(", ")}${isPadding ? " (padding)" : ""}`;
  };
  const start = clamp(row - MOST_LISTED / 2, 0, Math.max(0, array.rows - MOST_LISTED));
  return range(Math.min(array.rows, MOST_LISTED)).map((n) => new Option(name(start + n), start + n));
}

// `choices` has what the user has chosen and opened. It outlives the view.
function arrayView(array, choices, digits) {
  if (array.isScalar) return numberElement("span", array.numbers[0], digits);
  if (array.size === 0) return make("span", "tgs-note", `empty, ${shapeText(array.shape)}`);
  if (!array.map) return make("div", "tgs-array", factsOf(array));
  if (array.size <= FEW && array.rows <= PER_LINE) return make("div", "tgs-array", numberTable(array, range(array.rows)));

  const [canvas, marker, reading] = [heatMap(array), make("div", "tgs-marker"), make("div", "tgs-reading")];
  const choose = (row) => choices.chooseRow(array.rows, row);
  const under = ({ offsetX, offsetY }) => [
    clamp(Math.floor((offsetY / canvas.clientHeight) * array.rows), 0, array.rows - 1),
    clamp(Math.floor((offsetX / canvas.clientWidth) * array.columns), 0, array.columns - 1),
  ];
  canvas.onpointermove = canvas.onpointerdown = (event) => (reading.textContent = pointedAt(array, ...under(event)));
  canvas.onmouseleave = () => (reading.textContent = "");

  const hasRows = array.whole && array.rows > 1;
  const menu = Object.assign(make("select", "tgs-rows"), { ariaLabel: "The row whose numbers are shown" });
  menu.onchange = () => choose(Number(menu.value));
  if (hasRows) canvas.onpointerup = (event) => choose(under(event)[0]);
  const table = make("div");
  const title = array.whole ? "Numbers" : "First numbers";
  const numbers = choices.details("numbers", array.columns <= (choices.roomy ? MOST_LISTED : ROOM), title, table);
  const showRow = () => {
    const row = hasRows ? choices.row(array) : 0;
    menu.replaceChildren(...rowOptions(array, row));
    menu.value = row;
    marker.style.cssText = `top: ${(100 * row) / array.rows}%; height: ${100 / array.rows}%`;
    table.replaceChildren(numberTable(array, [row]));
  };
  choices.onRowChosen(showRow);
  showRow();
  const map = make("div", "tgs-map", canvas, hasRows && marker, reading);
  return make("div", "tgs-array", factsOf(array), map, make("div", "tgs-numbers", numbers, hasRows && menu));
}

// What the user chose or opened in the panel, which stays so from node to node.
class Choices {
  constructor() {
    this.rows = new Map(); // by the number of rows, so that one choice serves the whole batch
    this.opened = new Map();
    this.clear(false);
  }

  // For a new panel. A `roomy` one is about a single node.
  clear(roomy) {
    this.roomy = roomy;
    this.views = [];
  }

  // Until one is chosen, the first row with a NaN, or else the first that is not padding.
  row(array) {
    const first = (test) => Math.floor(array.numbers.findIndex(test) / array.columns);
    const usual = () => (Number.isNaN(array.norm) ? first(Number.isNaN) : first((_, n) => !array.isPadding(n)));
    return this.rows.get(array.rows) ?? usual();
  }

  chooseRow(count, row) {
    this.rows.set(count, row);
    for (const update of this.views) update();
  }

  onRowChosen(update) {
    this.views.push(update);
  }

  details(topic, open, title, content) {
    const summary = make("summary", "tgs-note", title);
    const details = Object.assign(make("details", "", summary, content), { open: this.opened.get(topic) ?? open });
    summary.onclick = () => void this.opened.set(topic, !details.open);
    return details;
  }
}
