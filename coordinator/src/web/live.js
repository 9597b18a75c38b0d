// Keeps a live page fresh, draws the fleet's charts, and binds the keys. The pages can be read without it.
// @ts-check
/// <reference lib="dom" />
/// <reference lib="dom.iterable" />

const POLL_MS = 1000;
const CHART_POINTS = 300;
/** A rate is taken over this many readings, since results are stored in bursts. */
const RATE_READINGS = 5;

/** @type {DOMStringMap[]} */
const readings = [];

/**
 * Keeps the reader's place: what is folded, what has the focus, and any selected text.
 * @param {Element} part
 * @param {Element} fresh
 */
function replace(part, fresh) {
  const selection = getSelection();
  if (selection && !selection.isCollapsed && selection.containsNode(part, true)) return false;
  for (const fold of fresh.querySelectorAll("details[id]")) {
    const old = document.getElementById(fold.id);
    if (old) fold.toggleAttribute("open", old.hasAttribute("open"));
  }
  if (part.isEqualNode(fresh)) return true;
  const stops = (
    /** @type {Element} */ root,
  ) => [.../** @type {NodeListOf<HTMLElement>} */ (root.querySelectorAll("a, summary"))];
  const focused = stops(part).find((stop) => stop === document.activeElement);
  const address = focused?.getAttribute("href");
  const alike = (/** @type {Element} */ root) => stops(root).filter((stop) => stop.getAttribute("href") === address);
  const place = focused ? alike(part).indexOf(focused) : -1;
  part.replaceWith(fresh);
  alike(fresh)[place]?.focus({ preventScroll: true });
  return true;
}

/** @returns {Promise<boolean>} whether there may be more to come */
async function refresh() {
  const response = await fetch(location.href, { headers: { accept: "text/html" } });
  if (response.status === 401 || response.status === 404) location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const replaced = [...document.querySelectorAll("[data-live]")].map((part) => {
    const fresh = page.getElementById(part.id);
    return !fresh || replace(part, fresh);
  });
  drawCharts();
  return replaced.includes(false) || page.querySelector("[data-poll]") !== null;
}

function drawCharts() {
  const reading = document.getElementById("reading")?.dataset;
  if (!reading || reading.time === readings.at(-1)?.time) return;
  if (readings.push({ ...reading }) > CHART_POINTS) readings.shift();
  const seconds = readings.map(({ time }) => (Number(time) - Number(readings[0].time)) / 1000);
  const span = seconds[seconds.length - 1];
  if (span === 0) return;
  for (const chart of document.querySelectorAll("figure")) {
    const levels = readings.map((each) => Number(each[chart.dataset.chart ?? ""]));
    const rates = levels.map((level, at) => {
      const from = Math.max(0, at - RATE_READINGS);
      return Math.max(0, (level - levels[from]) / (seconds[at] - seconds[from]));
    });
    // The first reading has no rate of its own.
    const values = "rate" in chart.dataset ? [rates[1], ...rates.slice(1)] : levels;
    const peak = Math.max(...values);
    const points = values.map((value, at) => `${100 * seconds[at] / span},${100 - 95 * value / (peak || 1)}`).join(" ");
    const shown = (/** @type {number} */ value) => value.toLocaleString("en", { maximumFractionDigits: 1 });
    chart.querySelector("polyline")?.setAttribute("points", points);
    chart.querySelector("polygon")?.setAttribute("points", `0,100 ${points} 100,100`);
    chart.querySelector("b")?.replaceChildren(shown(values[values.length - 1]));
    chart.querySelector("small")?.replaceChildren(`last ${Math.round(span)} s, peak ${shown(peak)}`);
  }
}

async function follow() {
  const connection = document.getElementById("connection");
  for (let live = true; live;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    if (document.hidden) continue;
    try {
      live = await refresh();
      connection?.replaceChildren();
    } catch {
      connection?.replaceChildren("Not up to date. Trying again…");
    }
  }
}

addEventListener("keydown", (event) => {
  const typing = event.target instanceof Element && event.target.matches("select, input:not([type=checkbox])");
  if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
  const target = document.querySelector(`[aria-keyshortcuts="${CSS.escape(event.key)}"]`);
  if (!(target instanceof HTMLElement)) return;
  event.preventDefault();
  target.focus({ preventScroll: target.matches("[type=checkbox]") });
  target.click();
});

drawCharts();
if (document.querySelector("[data-poll]")) follow();
