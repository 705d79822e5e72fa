// Plots what /metrics says, once a second.

/** @typedef {{ at: number, text: string }} Scrape */
/** @typedef {(now: Scrape, before: Scrape) => number} Measure NaN where there is nothing to show. */

const POINTS = 60;
/** Counters move with each checkpoint, so rates are taken over this many scrapes. */
const SMOOTHING = 3;

/** @type {(scrape: Scrape, name: string) => number} Summed over labels; NaN if it is absent. */
const total = ({ text }, name) => {
  const samples = [...text.matchAll(new RegExp(`^outboxd_${name}{.*} (.+)$`, "gm"))];
  return samples.length ? samples.reduce((sum, sample) => sum + Number(sample[1]), 0) : NaN;
};

/** @type {(name: string) => Measure} */
const rate = (name) => (now, before) =>
  Math.max(0, (total(now, name) || 0) - (total(before, name) || 0)) / (now.at - before.at);

/** @type {(step: number, units: string[]) => (value: number) => string} */
const scaled = (step, units) => (value) => {
  const power = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log(value) / Math.log(step))));
  return `${Number((value / step ** power).toPrecision(3))}${units[power]}`;
};

/** @type {(root: ParentNode, selector: string) => Element} */
const find = (root, selector) => /** @type {Element} */ (root.querySelector(selector));

/** @type {(title: string, show: (value: number) => string, measure: Measure) => (now: Scrape, before: Scrape) => void} */
const plot = (title, show, measure) => {
  const template = /** @type {HTMLTemplateElement} */ (find(document, "template"));
  const card = find(document, "main").appendChild(document.importNode(find(template.content, "section"), true));
  const values = Array.from({ length: POINTS }, () => NaN);
  find(card, "h2").textContent = title;
  return (now, before) => {
    const value = measure(now, before);
    values.shift();
    values.push(value);
    const peak = Math.max(0, ...values.filter(Number.isFinite));
    const steps = values.map((y, x) =>
      Number.isFinite(y) ? `${Number.isFinite(values[x - 1]) ? "L" : "M"}${x},${100 - (100 * y) / (peak || 1)}` : "",
    );
    find(card, "path").setAttribute("d", steps.join(""));
    find(card, "output").textContent = Number.isFinite(value) ? show(value) : "–";
    find(card, "small").textContent = `peak ${show(peak)}`;
  };
};

const count = scaled(1000, ["", "k", "M"]);
const plots = [
  plot("Events a second", count, rate("events_total")),
  plot(
    "Mean time from commit to acknowledgement",
    scaled(1000, [" ms", " s"]),
    (...scrapes) => (1000 * rate("latency_seconds_sum")(...scrapes)) / rate("latency_seconds_count")(...scrapes),
  ),
  plot("Lag", scaled(1024, [" B", " KiB", " MiB", " GiB", " TiB"]), (now) => total(now, "lag_bytes")),
  plot("Parked events", count, (now) => total(now, "parked_events")),
];

/** @type {(path: string) => Promise<{ ok: boolean, text: string }>} */
const get = async (path) => {
  try {
    const response = await fetch(path, { signal: AbortSignal.timeout(5000) });
    return { ok: response.ok, text: await response.text() };
  } catch {
    return { ok: false, text: "the relay does not answer" };
  }
};

/** @type {Scrape[]} */
let recent = [];

const refresh = async () => {
  const [metrics, health] = await Promise.all([get("metrics"), get("readyz")]);
  const now = { at: performance.now() / 1000, text: metrics.text };
  recent = metrics.ok ? [...recent.slice(-SMOOTHING), now] : [];
  plots.forEach((draw) => draw(now, recent[0] ?? now));
  find(document, "#pipeline").textContent = /pipeline="(\w*)"/.exec(now.text)?.[1] ?? "";
  Object.assign(find(document, "#health"), { textContent: health.text.trim(), className: health.ok ? "ready" : "" });
  setTimeout(refresh, 1000);
};

void refresh();
