// Figures over the nights, with their changes marked.

const signed = (ratio) => `${ratio > 1 ? "+" : ""}${Math.round(100 * (ratio - 1))}%`;
const dayOf = (night) => night.started.slice(0, 10);
const acceptedAt = (comparison, night) => comparison.acceptances.filter(({ run }) => run === night.started);
const isWorse = (figure, step) => (step.ratio < 1) === (figure === "speed");

function trackChart(comparison, track, { name, format, level, change }) {
  const { nights } = comparison;
  const series = [{ name, colour: colours[0], values: track.values }];
  if (known(level)) series.push({ name: "level", colour: colours[1], dashed: true, values: nights.map(() => level) });
  const where = (holds) => [...nights.keys()].filter((slot) => holds(nights[slot], slot));
  const stepAt = (slot) => track.steps.find(({ night }) => night === slot);
  const marks = [
    { name: "worse", colour: "var(--bad)", slots: where((night, slot) => night.started === change?.since || (stepAt(slot) && isWorse(track.figure, stepAt(slot)))) },
    { name: "better", colour: "var(--good)", slots: where((_, slot) => stepAt(slot) && !isWorse(track.figure, stepAt(slot))) },
    { name: "accepted", colour: colours[2], slots: where((night) => acceptedAt(comparison, night).length) },
  ].filter(({ slots }) => slots.length);
  const readout = (slot) => [
    `${dayOf(nights[slot])}: ${format(track.values[slot])}`,
    stepAt(slot) && `a step of ${signed(stepAt(slot).ratio)}`,
    nights[slot].started === change?.since && "the first bad night",
    nights[slot].loaded && "a loaded machine",
    ...nights[slot].changes,
  ].filter(Boolean).join("; ");
  return lineChart({ series, marks, names: nights.map(dayOf), across: "night", format, from: 0, readout, most: 5 });
}

// The nights on which a figure stepped, the environment changed or a run was accepted. The latest first.
function changesTable(comparison, link) {
  const steps = groupBy([comparison, ...comparison.cases].flatMap((c) => c.history.flatMap(({ figure, steps }) => steps.map((step) => ({ c, figure, ...step })))), ({ night }) => night);
  const describe = (all) => [...groupBy(all, (step) => `${step.figure} ${isWorse(step.figure, step) ? "worse" : "better"}`)].map(([words, some]) =>
    el("p", {}, el("span", { class: isWorse(some[0].figure, some[0]) ? "bad" : "good" }, words), ` ${signed(some[0].ratio)} in `,
      some[0].c.id === undefined ? "the mean of all cases" : link(some[0].c), some.length > 1 && `, and in ${some.length - 1} more`));
  const rows = comparison.nights.map((night, slot) => [
    dayOf(night), describe(steps.get(slot) ?? []), night.changes.map((change) => el("p", {}, change)),
    acceptedAt(comparison, night).map(({ reason, by }) => el("p", {}, by ? `${reason} (${by})` : reason)),
  ]).filter((row) => row.slice(1).some((cell) => cell.length)).reverse();
  return rows.length ? gradually(rows, 10, (some) => table(["night", "steps", "environment", "accepted"], some, "prose")) : faint("No figure stepped, and the environment never changed.");
}

function historySection(comparison, link) {
  const [overall] = comparison.history;
  return comparison.nights.length > 0 && section("history", `History of ${comparison.nights.length} nights`,
    overall && el("div", { class: "panels" }, panel("overall", "Speed of all cases, against their levels",
      trackChart(comparison, overall, { name: "geometric mean", format: percent, level: 1, change: comparison.speed }))),
    changesTable(comparison, link));
}
