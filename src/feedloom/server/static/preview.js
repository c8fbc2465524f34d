// Renders a response of /console/preview: the page, the sliders, the funnel and the learned values.

import { $, createElement, createQuote, formatCount, formatNumber } from "./common.js";
import { createItemLabel } from "./search.js";

const HUES = [212, 28, 145, 335, 265, 178, 48, 0, 95, 300];
const STAGE_LABELS = {
  read: "read state",
  merge: "merged",
  rank: "ranked",
  exposure: "not yet seen",
  rerank: "picked",
  fallback: "with fallback",
};
const INPUT_LABELS = { location: "needs a location", items: "needs an item" };
const INPUT_PROMPTS = {
  location: "This surface needs a location. Enter a latitude and a longitude, as in 40.73, -73.98.",
  items: "This surface needs a context item. Enter its id, or find it under Explain an item and press “+ context”.",
};

let configuredWeights = new Map(); // nominator → its weight in the configuration
let sliderOverrides = null; // the Map that the sliders write to

function applySourceColour(source, node) {
  const index = [...configuredWeights.keys()].indexOf(source);
  if (index >= 0) {
    node.classList.add("coloured");
    node.style.setProperty("--hue", HUES[index % HUES.length]);
  }
  return node;
}

// `weightOverrides` maps nominators to their sliders' weights. A slider updates it, then calls `onWeightChange`.
export function renderPreview(preview, request, weightOverrides, onWeightChange) {
  // Replacing a slider would interrupt its drag.
  if (sliderOverrides !== weightOverrides || JSON.stringify([...configuredWeights]) !== JSON.stringify(Object.entries(preview.weights))) {
    configuredWeights = new Map(Object.entries(preview.weights));
    sliderOverrides = weightOverrides;
    renderSliders(weightOverrides, onWeightChange);
  }
  const entries = preview.missing_input ? [] : preview.entries;
  $("notes").replaceChildren(...listNotes(preview, request).map((parts) => createElement("p", {}, ...parts)));
  $("entries").replaceChildren(...entries.map((entry, index) => createEntryRow(preview, entry, index)));
  $("funnel-section").hidden = Boolean(preview.missing_input);
  $("funnel").replaceChildren(...createFunnelRows(preview));
  renderExposedItems(preview.exposed);
  renderLearnedValues(preview.learned);
  $("toml").textContent = preview.toml;
}

// Returns the child nodes of each note.
function listNotes(preview, request) {
  const joinQuotes = (texts) => texts.flatMap((text) => [", ", createQuote(text)]).slice(1);
  const ignoredNames = Object.keys(request.weights).filter((name) => !Object.hasOwn(preview.applied_weights, name));
  const contextTitles = preview.context_items.map((item) => item.title || item.id);
  return [
    preview.unknown_items.length && ["Not in the catalogue: ", ...joinQuotes(preview.unknown_items), "."],
    preview.missing_input && [INPUT_PROMPTS[preview.missing_input]],
    contextTitles.length && ["Context: ", ...joinQuotes(contextTitles), "."],
    preview.variant && ["This user is in the variant ", createQuote(preview.variant), "."],
    ignoredNames.length && ["These weights have no nominator here, and are ignored: ", ...joinQuotes(ignoredNames), "."],
    preview.is_unknown_user && ["This user has no events, follows or interests, so the page is not personal."],
    preview.degraded.length && [`These failed and were left out: ${preview.degraded.join(", ")}.`],
    !preview.entries.length && !preview.missing_input && ["The page is empty. Ask about an item to see where it drops out."],
  ].filter(Boolean);
}

function renderSliders(weightOverrides, onWeightChange) {
  const max = Math.ceil(Math.max(3, ...[...configuredWeights.values()].map((weight) => 2 * weight), ...weightOverrides.values()));
  const rows = [...configuredWeights].map(([name, weight]) => {
    const value = weightOverrides.get(name) ?? weight;
    const output = createElement("output", {}, formatNumber(value));
    const slider = createElement("input", { type: "range", min: 0, max, step: 0.05, value, ariaLabel: name });
    slider.oninput = () => {
      output.value = slider.value;
      if (slider.valueAsNumber === weight) weightOverrides.delete(name);
      else weightOverrides.set(name, slider.valueAsNumber);
      onWeightChange();
    };
    return applySourceColour(name, createElement("div", { className: "weight" }, createElement("span", { title: name }, name), slider, output));
  });
  $("weights").replaceChildren(...rows);
}

function renderLearnedValues(learned) {
  $("learned").hidden = !learned;
  if (!learned) return;
  const maxMagnitude = Math.max(0.01, ...[learned.sources, learned.factors].flatMap(Object.values).map(Math.abs));
  const createRow = ([name, value]) => {
    const bar = createElement("div", { className: "bar" });
    bar.style.width = `${(50 * Math.abs(value)) / maxMagnitude}%`;
    bar.style.marginLeft = `${50 + (50 * Math.min(value, 0)) / maxMagnitude}%`;
    const text = `${value < 0 ? "−" : "+"}${Math.abs(value).toFixed(2)}`;
    const cells = [createElement("span", { title: name }, name), createElement("div", {}, bar), createElement("b", {}, text)];
    return applySourceColour(name, createElement("div", { className: "coefficient" }, ...cells));
  };
  const updateNote = learned.is_update_accepted ? "" : " The last update validated worse, and was discarded.";
  $("learned-summary").textContent = `Trained on ${formatCount(learned.request_count, "request")}.${updateNote}`;
  $("learned-sources").replaceChildren(...Object.entries(learned.sources).map(createRow));
  $("learned-factors").replaceChildren(...Object.entries(learned.factors).map(createRow));
}

function createSourceChips(sources) {
  const createChip = ([name, score]) => applySourceColour(name, createElement("span", { className: "chip" }, name, " ", createElement("i", {}, formatNumber(score))));
  return createElement("div", { className: "chips" }, ...Object.entries(sources).map(createChip));
}

// `baselineIndex` is the item's index for the same request with the configured weights, or -1.
function createPositionChange(baselineIndex, index) {
  if (baselineIndex < 0) return createElement("small", { className: "up" }, "new");
  if (baselineIndex > index) return createElement("small", { className: "up" }, `▲${baselineIndex - index}`);
  return createElement("small", { className: "down" }, baselineIndex < index ? `▼${index - baselineIndex}` : "");
}

function createScoreCell(entry, isChronological) {
  if (!isChronological) return createElement("div", { className: "score", title: "The ranker's score" }, formatNumber(entry.score));
  const text = entry.created === null ? "" : `${new Date(entry.created * 1000).toISOString().replace(/T(.{5}).*/, "\n$1")} UTC`;
  return createElement("div", { className: "score time", title: "The item's creation time" }, text);
}

function createEntryRow(preview, entry, index) {
  const label = createItemLabel(entry, " · ", createElement("span", { className: "reason" }, entry.reason));
  return createElement(
    "li",
    {},
    createElement("div", { className: "position" }, String(index + 1), createPositionChange(preview.baseline_ids.indexOf(entry.id), index)),
    createElement("div", {}, ...label, createSourceChips(entry.sources)),
    createScoreCell(entry, preview.is_chronological),
  );
}

function createFunnelRows({ stages, missing_inputs_by_nominator }) {
  const missingInputs = new Map(Object.entries(missing_inputs_by_nominator));
  const maxItemCount = Math.max(1, ...stages.map((stage) => stage.items));
  const names = [...configuredWeights.keys()].map((name) => `nominator:${name}`);
  // The read stage comes first, then the nominators in configuration order, then the other stages.
  const getSortKey = ({ name }) => {
    if (name === "read") return -1;
    return names.includes(name) ? names.indexOf(name) : names.length;
  };
  return stages.toSorted((a, b) => getSortKey(a) - getSortKey(b)).map((stage) => {
    const source = stage.name.split("nominator:")[1];
    const bar = createElement("div", { className: "bar" });
    bar.style.width = `${(100 * stage.items) / maxItemCount}%`;
    const row = createElement(
      "div",
      { className: "stage" },
      createElement("span", { title: stage.name }, source ?? STAGE_LABELS[stage.name] ?? stage.name),
      createElement("div", { className: "hint" }, INPUT_LABELS[missingInputs.get(source)] ?? bar),
      createElement("b", {}, stage.name === "read" ? "" : String(stage.items)),
      createElement("small", {}, `${(stage.seconds * 1000).toFixed(2)} ms`),
    );
    return applySourceColour(source, row);
  });
}

function renderExposedItems(exposed) {
  $("exposed").hidden = !exposed;
  if (!exposed) return;
  $("exposed-count").textContent = `Exposure removed ${formatCount(exposed.count, "candidate")}`;
  $("exposed-items").replaceChildren(...exposed.items.map((item) => createElement("li", {}, createElement("div", {}, ...createItemLabel(item)))));
}

export function renderExplanation(explanation, isChronological) {
  const outcome = [explanation.stage, explanation.rule].filter(Boolean).join(": ");
  const scoreText = explanation.score === null || isChronological ? "" : ` It scores ${formatNumber(explanation.score)}.`;
  $("answer").replaceChildren(
    createElement("b", { className: explanation.stage === "served" ? "up" : "down" }, outcome),
    createElement("p", {}, createElement("bdi", {}, explanation.item), `: ${explanation.detail}.${scoreText}`),
    createSourceChips(explanation.sources),
  );
}
