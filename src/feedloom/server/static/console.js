// The console's state, its copy in the URL fragment, and the requests that follow from it.

import { $, coalesceCalls, createElement, credentials, fetchJson, renderError } from "./common.js";
import { renderExplanation, renderPreview } from "./preview.js";
import { renderReport } from "./report.js";
import { attachItemSearch, attachUserSearch } from "./search.js";

const WEIGHT_PREFIX = "weight."; // of a URL parameter
const MAX_WEIGHT = 1e6;
const form = $("request");
const getField = (name) => form.elements.namedItem(name);

let userLocations = new Map(); // suggested user → location
let overridesBySurface = new Map(); // surface → nominator → its slider's weight
let activeTab = "preview";
let explainedItemId = "";
let currentUser = "";

function getWeightOverrides() {
  const surface = getField("surface").value;
  if (!overridesBySurface.has(surface)) overridesBySurface.set(surface, new Map());
  return overridesBySurface.get(surface);
}

// Ids are separated by commas. As in CSV, double quotes protect an id that has commas, quotes or outer spaces.
function parseIdList(text) {
  const matches = text.matchAll(/\s*(?:"((?:[^"]|"")*)"\s*(?=,|$)|([^,]+))/g);
  return [...matches].map(([, quoted, plain]) => quoted?.replaceAll('""', '"') ?? plain.trim()).filter(Boolean);
}

const formatIdList = (ids) => ids.map((id) => (/[,"]|^\s|\s$/.test(id) ? `"${id.replaceAll('"', '""')}"` : id)).join(", ");

function readPreviewRequest() {
  const coordinates = getField("location").value.split(/[\s,]+/).filter(Boolean).map(Number);
  if (coordinates.length && (coordinates.length !== 2 || !coordinates.every(Number.isFinite))) {
    throw new Error("Give the location as a latitude and a longitude, as in 40.73, -73.98.");
  }
  return {
    user: currentUser || null,
    surface: getField("surface").value,
    limit: Number(getField("limit").value),
    location: coordinates.length ? coordinates : null,
    items: parseIdList(getField("items").value),
    weights: Object.fromEntries(getWeightOverrides()),
  };
}

function readReportRequest() {
  const readTime = (name) => (getField(name).value ? Date.parse(`${getField(name).value}Z`) / 1000 : null);
  return {
    surface: getField("surface").value,
    by: getField("by").value,
    start: readTime("start"),
    end: readTime("end"),
    experiment: getField("experiment").value.trim() || null,
  };
}

async function loadPreview(isStale) {
  const request = readPreviewRequest();
  const weightOverrides = getWeightOverrides();
  const preview = await fetchJson("console/preview", request);
  if (weightOverrides !== getWeightOverrides()) return; // the surface changed, or the weights were reset
  renderPreview(preview, request, weightOverrides, refreshView);
  if (!explainedItemId || preview.missing_input) return $("answer").replaceChildren();
  if (isStale()) return;
  try {
    const explanation = await fetchJson("v1/why", { ...request, weights: preview.applied_weights, item: explainedItemId });
    renderExplanation(explanation, preview.is_chronological);
  } catch (error) {
    $("answer").replaceChildren(createElement("p", { className: "down" }, error.message));
  }
}

const loadActiveTab = coalesceCalls(async (isStale) => {
  const tab = activeTab;
  try {
    if (tab === "report") renderReport(await fetchJson("v1/report", readReportRequest()));
    else await loadPreview(isStale);
    $(tab).hidden = false;
    renderError(null);
    $("copy").disabled = isStale();
  } catch (error) {
    renderError(error);
  }
  if (isStale()) return;
  document.body.ariaBusy = false;
  writeUrl(); // not on each slider event, because browsers limit the rate of history updates
});

function refreshView() {
  document.body.ariaBusy = true;
  document.body.dataset.activeTab = activeTab;
  for (const button of $("tabs").children) button.ariaSelected = button.value === activeTab;
  $("reset").disabled = !getWeightOverrides().size;
  $("copy").disabled = true; // until the TOML has the current weights
  $("copy").textContent = "Copy";
  return loadActiveTab();
}

function writeUrl() {
  // An empty user or location differs from an absent one, which takes a default.
  const parameters = new URLSearchParams([...new FormData(form)].filter(([name, value]) => value || ["user", "location"].includes(name)));
  for (const [name, weight] of getWeightOverrides()) parameters.set(WEIGHT_PREFIX + name, weight);
  if (explainedItemId) parameters.set("why", explainedItemId);
  if (activeTab === "report") parameters.set("tab", activeTab);
  history.replaceState(null, "", `#${parameters}`);
}

function loadUrl() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  form.reset();
  selectUser(parameters.get("user") ?? userLocations.keys().next().value ?? "");
  const surface = parameters.get("surface");
  const surfaceField = getField("surface");
  if (surface && ![...surfaceField.options].some(({ value }) => value === surface)) {
    surfaceField.add(new Option(surface, surface)); // so that the server reports the unknown name
  }
  for (const field of form.elements) {
    if (field.name !== "user" && parameters.has(field.name)) field.value = parameters.get(field.name);
  }
  overridesBySurface = new Map();
  for (const [name, text] of parameters) {
    const weight = Number.parseFloat(text);
    if (name.startsWith(WEIGHT_PREFIX) && weight >= 0 && weight <= MAX_WEIGHT) getWeightOverrides().set(name.slice(WEIGHT_PREFIX.length), weight);
  }
  explainedItemId = parameters.get("why") ?? "";
  activeTab = parameters.get("tab") === "report" ? "report" : "preview";
  refreshView();
}

function selectUser(user) {
  currentUser = user.trim();
  getField("user").value = currentUser;
  getField("location").value = userLocations.get(currentUser)?.join(", ") ?? "";
}

async function explainItem(itemId) {
  explainedItemId = itemId;
  await refreshView();
  $("answer").scrollIntoView({ block: "nearest" });
}

async function initialiseConsole() {
  const formOptions = await fetchJson("console/choices");
  userLocations = new Map(Object.entries(formOptions.users));
  $("namespace").textContent = formOptions.namespace === "feedloom" ? "console" : formOptions.namespace;
  getField("surface").replaceChildren(...formOptions.surfaces.map((name) => new Option(name, name)));
  window.onhashchange = loadUrl;
  loadUrl();
}

attachUserSearch(getField("user"));
const identifyItem = attachItemSearch($("item-query"));
const submitHandlers = {
  request: refreshView,
  why: async () => explainItem((await identifyItem()) ?? ""),
  unlock: () => {
    credentials.apiKey = $("unlock").elements.key.value.trim();
    initialiseConsole().catch(renderError);
  },
};
for (const [id, submit] of Object.entries(submitHandlers)) {
  $(id).onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
}
form.onchange = () => {
  if (getField("user").value.trim() !== currentUser) selectUser(getField("user").value);
  refreshView();
};
for (const button of $("tabs").children) {
  button.onclick = () => {
    activeTab = button.value;
    refreshView();
  };
}
document.addEventListener("explain-item", ({ detail }) => explainItem(detail));
document.addEventListener("add-context-item", ({ detail }) => {
  getField("items").value = formatIdList([...new Set([...parseIdList(getField("items").value), detail])]);
  refreshView();
});
$("reset").onclick = () => {
  overridesBySurface.delete(getField("surface").value);
  refreshView();
};
$("copy").onclick = async () => {
  try {
    await navigator.clipboard.writeText($("toml").textContent);
    $("copy").textContent = "Copied";
  } catch {
    getSelection().selectAllChildren($("toml")); // the Clipboard API needs HTTPS or localhost
    $("copy").textContent = "Press Ctrl+C";
  }
};
initialiseConsole().catch(renderError);
