// Renders a response of /v1/report as one chart for each rate. SVG coordinates are percentages, so text never scales.

import { $, createElement, createHint, createQuote, formatCount } from "./common.js";

const MAX_ROWS = 50;
const MAX_TICK_INTERVALS = 5;

function createSvgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const formatPercent = (fraction) => `${Number((100 * fraction).toPrecision(3))}%`;
const formatSigned = (fraction) => `${fraction < 0 ? "−" : "+"}${Number((100 * Math.abs(fraction)).toPrecision(3))}`;

function formatGroup(report, group) {
  if (group === null) return report.rows.length > 1 ? "No variant" : "All users";
  return report.by === "position" ? `Position ${group}` : group;
}

// Returns ticks from 0 to at least `maxValue`, at a step of 1, 2 or 5 times a power of ten.
function computeTicks(maxValue) {
  const minStep = Math.min(maxValue || 1, 1) / MAX_TICK_INTERVALS;
  const power = 10 ** Math.floor(Math.log10(minStep));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((candidate) => candidate >= minStep);
  return Array.from({ length: Math.ceil((minStep * MAX_TICK_INTERVALS) / step - 1e-9) + 1 }, (_, index) => index * step);
}

const formatX = (value, ticks) => `${(100 * value) / ticks.at(-1)}%`;

function createBar(rate, [low, high], ticks, label) {
  const createVerticalLine = (value, y1, y2, name) => createSvgElement("line", { class: name, x1: formatX(value, ticks), x2: formatX(value, ticks), y1, y2 });
  return createSvgElement(
    "svg",
    { height: 24, role: "img", "aria-label": label },
    ...ticks.map((tick) => createVerticalLine(tick, 0, 24, "grid")),
    createSvgElement("rect", { y: 4, height: 16, width: formatX(rate, ticks) }),
    createSvgElement("line", { class: "interval", x1: formatX(low, ticks), x2: formatX(high, ticks), y1: 12, y2: 12 }),
    createVerticalLine(low, 7, 17, "cap"),
    createVerticalLine(high, 7, 17, "cap"),
  );
}

function createAxis(ticks) {
  const getAnchor = (index) => ({ 0: "start", [ticks.length - 1]: "end" })[index] ?? "middle";
  const labels = ticks.map((tick, index) => createSvgElement("text", { x: formatX(tick, ticks), y: 12, "text-anchor": getAnchor(index) }, formatPercent(tick)));
  return createElement("div", { className: "rate axis" }, createSvgElement("svg", { height: 16, "aria-hidden": true }, ...labels));
}

function createComparison({ difference, difference_interval: [low, high], lift, p_value, is_significant }) {
  const direction = difference > 0 ? "higher" : "lower";
  const colour = difference > 0 ? "up" : "down";
  const outcome = createElement("b", { className: is_significant ? colour : "" }, is_significant ? `Significantly ${direction}` : "Not significant");
  const liftText = lift === null ? "" : `, lift ${formatSigned(lift)}%`;
  const pText = p_value < 0.001 ? "p < 0.001" : `p = ${Number(p_value.toPrecision(2))}`;
  return createElement("p", { className: "comparison" }, outcome, `: ${formatSigned(difference)} points (${formatSigned(low)} to ${formatSigned(high)})${liftText}, ${pText}`);
}

// `getMetric(row)` returns the row's rate, its interval, and its comparison with the control if it has one.
function createChart(report, heading, getMetric) {
  const rows = report.rows.slice(0, MAX_ROWS);
  const hasTrials = (row) => (report.denominator === "served" ? row.served_count : row.impression_count) > 0;
  const ticks = computeTicks(Math.max(0, ...rows.filter(hasTrials).map((row) => getMetric(row).interval[1])));
  const createRow = (row) => {
    const { rate, interval, comparison } = getMetric(row);
    const group = formatGroup(report, row.group);
    const label = createElement("span", {}, createElement("bdi", {}, group));
    if (row.group !== null && row.group === report.control) label.append(" ", createElement("small", {}, "control"));
    if (!hasTrials(row)) return createElement("div", { className: "rate" }, label, createElement("small", { className: "value" }, "no impressions"));
    const intervalText = interval.map(formatPercent).join(" to ");
    return createElement(
      "div",
      { className: "rate" },
      label,
      createBar(rate, interval, ticks, `${group}: ${formatPercent(rate)}, ${intervalText}`),
      createElement("span", { className: "value" }, createElement("b", {}, formatPercent(rate)), " ", createElement("small", {}, `(${intervalText})`)),
      comparison ? createComparison(comparison) : "",
    );
  };
  return createElement("section", { className: "chart" }, createElement("h2", {}, createElement("bdi", {}, heading)), ...rows.map(createRow), createAxis(ticks));
}

function createCountTable(report) {
  const createRow = (tag, cells) => createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, cell.toLocaleString("en"))));
  const rows = report.rows.slice(0, MAX_ROWS).map((row) => createRow("td", [formatGroup(report, row.group), row.user_count, row.served_count, row.impression_count]));
  const table = createElement("table", {}, createRow("th", [report.by, "users", "served", "impressions"]), ...rows);
  return createElement("section", {}, createElement("h2", {}, "Sample sizes"), table);
}

function createEmptyState(report) {
  const hasFilters = report.start !== null || report.end !== null || report.experiment !== null;
  return createElement(
    "section",
    { id: "empty-report" },
    createElement("h2", {}, createElement("span", {}, "No pages of ", createQuote(report.surface), " to report")),
    hasFilters ? createElement("p", {}, "Widen the period or clear the experiment to include more pages.") : "",
    createElement("p", {}, "Serve pages to users with POST /v1/feed, and send their events to POST /v1/events. Each event is attributed to the page that served its item."),
    createHint("Peeks, such as this console's previews, anonymous pages and pages with a forced variant are not counted."),
  );
}

function createSummary(report) {
  const denominator = report.denominator === "served" ? "served items, as no impressions were recorded" : "impressions";
  const parts = [`Rates are fractions of ${denominator}. CTR counts any event of positive weight. Lines are 95% confidence intervals, with the user as the unit.`];
  if (report.experiment !== null) parts.push(" Experiment: ", createQuote(report.experiment), ".");
  if (report.rows.length > MAX_ROWS) parts.push(` Only the first ${MAX_ROWS} of ${formatCount(report.rows.length, "row")} are shown; “feedloom report” prints all.`);
  return createElement("p", { className: "summary" }, ...parts);
}

export function renderReport(report) {
  const warnings = report.warnings.map((warning) => createElement("p", { className: "warning", role: "alert" }, warning));
  if (!report.rows.length) return $("report").replaceChildren(...warnings, createEmptyState(report));
  const ctrChart = createChart(report, "CTR", (row) => ({ rate: row.ctr, interval: row.ctr_interval, comparison: row.ctr_comparison }));
  const eventCharts = Object.keys(report.rows[0].event_rates).map((type) =>
    createChart(report, `${type} rate`, (row) => ({
      rate: row.event_rates[type],
      interval: row.event_rate_intervals[type],
      comparison: Object.hasOwn(row.event_comparisons, type) && row.event_comparisons[type],
    })),
  );
  $("report").replaceChildren(...warnings, createSummary(report), ctrChart, ...eventCharts, createCountTable(report));
}
