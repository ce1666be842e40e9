// Elements and numbers. Text only ever enters the page as text, never as markup.

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.flat().filter((child) => child !== null && child !== false));
  return element;
}

function makeSvg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat());
  return element;
}

const button = (words, onclick) => Object.assign(make("button", "", words), { type: "button", onclick });
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const range = (length) => Array.from({ length }, (_, index) => index);

const DIGITS = 4;
const MOST_DIGITS = 17;
const rounded = (value, digits) => Number(value.toPrecision(digits));

// The fewest digits that are `enough`, or the usual number if none are.
function digitsUntil(enough, least = DIGITS, most = MOST_DIGITS) {
  for (let digits = least; digits <= most; digits++) if (enough(digits)) return digits;
  return least;
}

function numberText(value, least = DIGITS) {
  if (Number.isNaN(value)) return "NaN";
  const size = Math.abs(value);
  let text = "∞";
  if (size < Infinity) {
    // 1.0001 must not pass for 1.
    const digits = size < 100 ? digitsUntil((n) => !Number.isInteger(rounded(size, n)), least, 6) : least;
    const plain = size === 0 || (rounded(size, digits) >= 1e-4 && size < 10 ** Math.max(digits, DIGITS));
    text = plain
      ? String(Number.isInteger(size) ? size : rounded(size, digits))
      : size.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  }
  return ((value < 0 ? "-" : "") + text).replaceAll("-", "−");
}

function numberElement(tag, value, digits) {
  const element = make(tag, Number.isNaN(value) ? "tgs-number tgs-nan" : "tgs-number", numberText(value, digits));
  element.dataset.value = value;
  return element;
}
