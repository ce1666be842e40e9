// The arrays of the story, unpacked when they are first looked at. viz/arrays.py packs them.

const SHADES = 253; // of a packed heat map. The codes after them are these:
const NOT_FINITE = [-Infinity, Infinity, NaN];

const bytesOf = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
const shapeText = (shape) => (shape.length > 1 ? shape.join("×") : `(${shape.map((n) => n + ",")})`);
const shapeWords = (shape) => (shape.length ? `shape ${shapeText(shape)}` : "scalar");

// An array is a table whose rows are its leading axes. `numbers` has all of it if it is `whole`.
// Otherwise it has the first few or none, and `map` may have a coarser table.
class Values {
  constructor(layout, numbers, shades) {
    Object.assign(this, layout);
    this.size = this.shape.reduce((a, b) => a * b, 1);
    this.columns = this.shape.at(-1) ?? 1;
    this.rows = this.size / this.columns;
    this.numbers = new (this.single ? Float32Array : Float64Array)(bytesOf(numbers).buffer);
    if (this.whole) {
      const real = this.numbers.filter((_, index) => !this.isPadding(index));
      const finite = real.filter(Number.isFinite);
      this.low = finite.reduce((a, b) => Math.min(a, b), finite[0] ?? NaN);
      this.high = finite.reduce((a, b) => Math.max(a, b), finite[0] ?? NaN);
      this.norm = real.some(Number.isNaN) ? NaN : real.reduce((a, b) => Math.hypot(a, b), 0);
      this.map = { cells: this.numbers, columns: this.columns, patch: [1, 1] };
      return;
    }
    [this.low, this.high, this.norm] = this.numbers;
    this.numbers = this.numbers.subarray(3);
    if (!shades) return;
    const value = (code) => NOT_FINITE[code - SHADES] ?? this.low + (code / (SHADES - 1)) * (this.high - this.low);
    const columns = Math.ceil(this.columns / this.patch[1]);
    this.map = { cells: Float64Array.from(bytesOf(shades), value), columns, patch: this.patch };
  }

  get isScalar() {
    return this.size === 1;
  }

  // The index along each axis of the element at `position`.
  indices(position) {
    return this.shape.reduceRight((found, size) => {
      found.unshift(position % size);
      position = Math.floor(position / size);
      return found;
    }, []);
  }

  isPadding(position) {
    return this.padding !== null && this.padding.rows.includes(this.indices(position)[this.padding.axis]);
  }

  // An element, with all the digits that its type has.
  describe(position) {
    const index = `[${this.indices(position).join(", ")}]`;
    if (this.isPadding(position)) return `${index} is padding`;
    const value = this.numbers[position];
    const stored = this.single ? Math.fround : Number;
    return `${index} = ${numberText(value, digitsUntil((n) => stored(rounded(value, n)) === value))}`;
  }
}

// Gives the array of a number.
function arraysOf({ arrays, layouts }) {
  const unpacked = [];
  return (index) => {
    const [layout, ...packed] = arrays[index];
    return (unpacked[index] ??= new Values(layouts[layout], ...packed));
  };
}
