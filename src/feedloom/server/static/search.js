// Searches for items and users as their fields are edited.

import { $, coalesceCalls, createElement, createHint, createQuote, fetchJson, formatCount } from "./common.js";

const DEBOUNCE_MS = 200;

function debounceCalls(callback) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(callback, DEBOUNCE_MS);
  };
}

// Returns the item's title, as a button that requests its explanation, and its id and author.
export function createItemLabel(item, ...details) {
  const onclick = () => document.dispatchEvent(new CustomEvent("explain-item", { detail: item.id }));
  const byline = [createElement("bdi", { className: "id" }, item.id)];
  if (item.author) byline.push(" by ", createElement("bdi", {}, item.author));
  return [
    createElement("button", { className: "title", type: "button", title: "Explain this item", onclick }, createElement("bdi", {}, item.title || item.id)),
    createElement("span", { className: "hint" }, ...byline, ...details),
  ];
}

function createMatchRow(item) {
  const onclick = () => document.dispatchEvent(new CustomEvent("add-context-item", { detail: item.id }));
  const button = createElement("button", { type: "button", title: "Add to the context items", onclick }, "+ context");
  return createElement("li", {}, createElement("div", {}, ...createItemLabel(item)), button);
}

function createItemResults(query, { matches, has_more, scanned_count }) {
  const nodes = [createElement("ul", {}, ...matches.map(createMatchRow))];
  if (!matches.length) nodes.push(createHint("No title, author or id matches ", createQuote(query), "."));
  if (has_more) nodes.push(createHint("More items match. Add a word to narrow the search."));
  if (scanned_count !== null) nodes.push(createHint(`The search timed out after the newest ${formatCount(scanned_count, "item")}. An exact id or author is always found.`));
  return nodes;
}

// Lists the items that match `input`. Returns a function that searches at once, and resolves to the id that the query
// identifies, if there is exactly one.
export function attachItemSearch(input) {
  let identifiedId;
  const searchItems = coalesceCalls(async (isStale) => {
    const query = input.value.trim();
    identifiedId = undefined;
    if (!query) return $("matches").replaceChildren();
    try {
      const result = await fetchJson("console/items", { query });
      if (isStale()) return;
      const titleMatches = result.matches.filter(({ title }) => title?.toLowerCase() === query.toLowerCase());
      const idMatches = result.matches.filter(({ id }) => id === query);
      identifiedId = [idMatches, titleMatches, result.matches].find((items) => items.length === 1)?.[0].id;
      $("matches").replaceChildren(...createItemResults(query, result));
    } catch (error) {
      $("matches").replaceChildren(createElement("p", { className: "down" }, error.message));
    }
  });
  input.oninput = debounceCalls(searchItems);
  return async () => {
    await searchItems();
    return identifiedId;
  };
}

// Fills the datalist of `input` with the users whose ids contain its text.
export function attachUserSearch(input) {
  const searchUsers = coalesceCalls(async (isStale) => {
    const query = input.value.trim();
    const result = await fetchJson("console/users", { query }).catch(() => ({ matches: [] })); // the preview reports errors
    if (isStale()) return;
    input.list.replaceChildren(...result.matches.map((user) => new Option(user, user)));
    $("user-search-limit").textContent = result.scanned_count ? `(searched ${result.scanned_count.toLocaleString("en")})` : "";
  });
  input.oninput = debounceCalls(searchUsers);
  input.onfocus = input.oninput;
}
