// One case in full.

function toneOf(c) {
  if (!c.as_expected) return c.status === "pass" || c.status === "fail" ? "bad" : "unsure";
  return c.status === "pass" ? "good" : "known";
}

const why = (reason) => faint(`Not measured: ${reason ?? "the case did not run to its end"}.`);

function checksPanel({ checks }) {
  const tones = { pass: "good", fail: "bad", warn: "unsure", not_run: "known" };
  const rows = checks.map((check) => [
    check.name,
    el("span", { class: tones[check.status] }, check.status.replace("_", " ")),
    digits(check.tolerance_used),
    [check.tensor, known(check.step) && `step ${check.step}`, check.note].filter(Boolean).join(", "),
  ]);
  return panel("checks", "Checks", rows.length ? table(["check", "result", ">tolerance used", "worst at"], rows) : why());
}

function errorsPanel({ precision }, { gradients }) {
  // A share that is not finite is written as null.
  const worst = (tensor) => Math.max(0, ...tensor.tolerance_used.map((used) => used ?? Infinity));
  const steps = extent(gradients.map((tensor) => tensor.tolerance_used.length))[1];
  const title = "Gradient error against tolerance, by tensor and step";
  if (!(steps > 0)) return panel("errors", title, faint("No gradient was compared."));
  const cell = (tensor, step) => {
    const used = tensor.tolerance_used[step];
    if (used === undefined) return "";
    const paint = used === null || used > 1 ? "var(--bad) 60%" : `var(--first) ${Math.round(8 + 60 * used)}%`;
    return el("div", {
      style: `padding:0 4px;background:color-mix(in srgb,${paint},transparent)`,
      title: `relative error ${digits(tensor.relative_error[step])}`,
    }, used === null ? "NaN" : used < 10 ? used.toFixed(2) : digits(used));
  };
  const columns = [...Array(steps).keys()];
  // A step that the loss scaler skips has no column.
  const label = (index) => (precision === "fp16" ? `>update ${index + 1}` : `>step ${index}`);
  const draw = (tensors) => table(["tensor, worst first", ...columns.map(label)],
    tensors.map((tensor) => [tensor.name + (tensor.judged ? "" : " (not judged)"), ...columns.map((step) => cell(tensor, step))]));
  return panel("errors", title, faint("1 is the limit. Below it, the difference is rounding."),
    gradually([...gradients].sort((a, b) => worst(b) - worst(a) || 0), 100, draw));
}

function lossPanel({ curve }) {
  const title = "Loss against one device";
  if (!curve.some((point) => known(point.loss) || known(point.reference_loss))) return panel("loss", title, faint("No loss was compared."));
  const precise = orDash((value) => String(Number(value.toPrecision(7))));
  const series = [
    { name: "this case", colour: colours[0], values: curve.map((point) => point.loss) },
    { name: "one device", colour: colours[1], values: curve.map((point) => point.reference_loss), dashed: true },
  ];
  const gap = ({ loss, reference_loss }) => (known(loss) && known(reference_loss) ? digits(loss - reference_loss) : "not finite");
  return panel("loss", title, lineChart({
    series, names: curve.map((point) => point.step), across: "step", format: precise,
    readout: (slot) => `step ${curve[slot].step}: ${valuesAt(series, slot, precise)}, gap ${gap(curve[slot])}`,
  }));
}

function timePanel(c, { ranks, unmeasured }) {
  const title = "Compute, wait and idle time by rank";
  const step = c.metrics.step_seconds?.median;
  if (!ranks.some((rank) => known(rank.wait_seconds)) || !known(step))
    return panel("time", title, why(ranks[0]?.unmeasured.wait_seconds ?? unmeasured.step_seconds));
  const compute = ranks.map((rank) => rank.compute_seconds);
  const wait = ranks.map((rank) => rank.exposed_seconds ?? rank.wait_seconds);
  const idle = ranks.map((rank, i) => Math.max(rank.bubble_seconds ?? 0, step - compute[i] - wait[i]));
  return panel("time", title, rankChart({
    ranks, format: seconds,
    series: [
      { name: "compute", colour: colours[0], values: compute },
      { name: "wait", colour: colours[1], values: wait },
      { name: "idle", colour: "var(--idle)", values: idle },
    ],
  }), faint("Wait is communication. Idle is the pipeline's bubble, and the rest of the slowest rank's step. ",
    c.oversubscribed && "Ranks shared cores or GPUs, so these are not the layout's times."));
}

function memoryPanel({ ranks, unmeasured }) {
  const title = "Peak memory against the prediction";
  if (!ranks.some((rank) => known(rank.peak_memory_bytes))) return panel("memory", title, why(unmeasured.peak_memory_bytes));
  const series = [["parameters", "parameter_bytes"], ["gradients", "gradient_bytes"], ["optimizer", "optimizer_bytes"]]
    .map(([name, key], i) => ({ name, colour: colours[i], values: ranks.map((rank) => rank[key]) }));
  const rest = ranks.map((rank, slot) => Math.max(0, series.reduce((left, one) => left - one.values[slot], rank.peak_memory_bytes)));
  series.push({ name: "activations and buffers", colour: "var(--idle)", values: rest });
  const planned = ranks.map((rank) => rank.planned?.peak_memory_bytes);
  const mark = planned.some(known) ? { name: "predicted peak", colour: "var(--ink)", values: planned } : null;
  return panel("memory", title, rankChart({ ranks, series, mark, format: bytes }),
    !mark && faint(`There is no prediction: ${ranks[0].unmeasured.planned ?? "the trace does not have it"}.`));
}

function expertsPanel({ experts }) {
  if (!experts.length) return null;
  const most = extent(experts.flatMap(({ tokens }) => tokens))[1];
  const cell = (count) => el("div", {
    style: `padding:0 4px;background:color-mix(in srgb,var(--first) ${Math.round((60 * count) / most)}%,transparent)`,
  }, count.toFixed(0));
  const draw = (layers) => table(["layer", ...experts[0].tokens.map((_, expert) => `>${expert}`)],
    layers.map(({ layer, tokens }) => [layer, ...tokens.map(cell)]));
  return panel("experts", "Tokens a step, by layer and expert", gradually(experts, 32, draw));
}

function auditPanels({ audit }) {
  const names = audit.timeline.map((point) => point.step);
  const over = (id, title, series, format, ...notes) => series.some(({ values }) => values.some(known)) &&
    panel(id, title, lineChart({ series, names, across: "step", format, from: 0, joined: true, most: 6 }), ...notes);
  const one = (name, read, colour = colours[0]) => [{ name, colour, values: audit.timeline.map(read) }];
  const checks = [...new Set(audit.timeline.flatMap((point) => Object.keys(point.tolerance_used)))];
  const hasFailed = (name) => audit.timeline.some((point) => point.tolerance_used[name] >= 1);
  // One failure far past the limit would flatten the rest.
  const used = (name) => (point) => (known(point.tolerance_used[name]) ? Math.min(point.tolerance_used[name], 1) : null);
  return [
    over("steps", "Step time", one("step", (point) => point.step_seconds), seconds, faint(`${audit.checked_steps} of ${audit.steps} steps were checked.`)),
    over("resting", "Memory between steps", one("fullest rank", (point) => point.memory_bytes), bytes),
    checks.filter((name) => audit.timeline.some((point) => point.tolerance_used[name] > 0)).map((name) =>
      over(`check-${name}`, `Tolerance used: ${name}`, one(name, used(name), hasFailed(name) ? "var(--bad)" : colours[0]), digits, faint("1 is a failure."))),
  ];
}

function caseView(c) {
  const details = dataOf(`details-${c.index}`);
  const keys = Object.entries(details.config).map(([key, value]) => `${key}=${typeof value === "string" ? value : JSON.stringify(value)}`);
  const transports = c.transports.length ? ` (${c.transports.join(", ")})` : "";
  return [
    el("h3", {}, c.id, ": ", el("span", { class: toneOf(c) }, c.outcome)),
    faint(`${c.world_size} ${c.world_size === 1 ? "rank" : "ranks"} on ${c.device} over ${c.backend}${transports}. `,
      c.bench?.gated_on && `Its checks are those of ${c.bench.gated_on}. `, c.expected_reason && `Expected ${c.expected}: ${c.expected_reason}`),
    c.as_expected && findingLines(c.findings),
    el("div", { class: "panels" },
      c.audit ? [checksPanel(details), timePanel(c, details), auditPanels(c)]
        : [errorsPanel(c, details), lossPanel(details), timePanel(c, details), memoryPanel(details), expertsPanel(details), checksPanel(details)],
      panel("keys", "Keys, and how to run it alone", commandLine(c.reproduce), faint(keys.join(", ")), c.folder && faint(`Evidence: ${c.folder}`))),
  ];
}
