// Figures as text. One that was not measured is a dash.

const known = (value) => typeof value === "number";
const orDash = (format) => (value) => (known(value) ? format(value) : "–");

const digits = orDash((value) => {
  const size = Math.abs(value);
  return size !== 0 && (size < 1e-3 || size >= 1e6) ? value.toExponential(1) : String(Number(value.toPrecision(3)));
});

const scaled = (units) => orDash((value) => {
  let unit = 0;
  for (; Math.abs(value) >= 999.5 && unit + 1 < units.length; unit++) value /= 1000;
  return digits(value) + units[unit];
});
const bytes = scaled([" B", " kB", " MB", " GB", " TB"]);
const count = scaled(["", "k", "M", "B"]);
const seconds = orDash((value) => (value >= 1 ? `${digits(value)} s` : `${digits(value * 1000)} ms`));
const percent = orDash((value) => `${Math.round(100 * value)}%`);
