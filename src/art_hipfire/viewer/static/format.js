// Numbers, times and stored values as short text.

const DIGITS = 3;
const MOST_DIGITS = 12; // Beyond this, numbers differ only by rounding.

// Rounds a number to some significant digits, and never within its whole part. Anything else becomes a dash.
export function number(value, digits = DIGITS) {
  if (typeof value !== "number") return "–";
  const size = Math.abs(value);
  if (size >= 1e12 || (size > 0 && size < 1e-3))
    return value.toExponential(digits - 2).replace(/\.?0+e/, "e");
  const rounded = size < 10 ** (digits - 1) ? Number(value.toPrecision(digits)) : Math.round(value);
  return String(rounded).replace(/^-?\d+/, (whole) => whole.replace(/\B(?=(\d{3})+$)/g, ","));
}

// Whether a number is small and not whole. An advantage of 0.999998 is 1 but for its divisor's epsilon.
const isFraction = (value) => Math.abs(value) < 100 && Math.abs(value - Math.round(value)) > 2e-5;

// Returns `format` with as many digits as it takes for those of the values that differ to look different.
// A small one that is nearly whole, such as 3.996, does not pass for whole either.
export function apart(values, format = number) {
  const known = values.filter((value) => typeof value === "number");
  const all = [...known, ...known.filter(isFraction).map(Math.round)];
  const looks = (digits) => new Set(all.map((value) => format(value, digits))).size;
  const wanted = looks(MOST_DIGITS);
  let digits = DIGITS;
  while (looks(digits) < wanted) digits++;
  return (value) => format(value, digits);
}

export const alone = (value, format) => apart([value], format)(value);

export const signed = (value, digits) => (value > 0 ? "+" : "") + number(value, digits);
export const percent = (value, digits) =>
  typeof value === "number" ? `${number(value * 100, digits)}%` : "–";
export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
export const capital = (text) => text[0].toUpperCase() + text.slice(1);

// Says how long ago a Unix time was.
export function ago(seconds) {
  const past = Date.now() / 1000 - seconds;
  const unit = [
    [86400, "day"],
    [3600, "hour"],
    [60, "minute"],
  ].find(([size]) => past >= size);
  return unit ? `${count(Math.floor(past / unit[0]), unit[1])} ago` : "just now";
}

// Formats any stored JSON value.
export function stored(value) {
  if (typeof value === "number" && !Number.isInteger(value)) return String(Number(value.toPrecision(6)));
  return typeof value === "string" ? value : JSON.stringify(value);
}

// Returns the mean of the values that are numbers, or null.
export function mean(values) {
  const known = values.filter((value) => typeof value === "number");
  return known.length ? known.reduce((sum, value) => sum + value) / known.length : null;
}

// Returns the least and the greatest of the values that are numbers.
export function extent(values) {
  let low = Infinity;
  let high = -Infinity;
  for (const value of values) {
    if (typeof value !== "number") continue;
    low = Math.min(low, value);
    high = Math.max(high, value);
  }
  return [low, high];
}
