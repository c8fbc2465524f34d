// DOM and HTTP helpers. Data enters the page only through `createElement` or textContent, so it is never parsed as HTML.

export const $ = (id) => document.getElementById(id);
export const credentials = { apiKey: "" }; // held in memory only

export function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const createHint = (...children) => createElement("p", { className: "hint" }, ...children);
export const createQuote = (text) => createElement("q", {}, createElement("bdi", {}, text));
export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const formatNumber = (number) => (Math.abs(number) >= 1000 ? number.toFixed(0) : String(Number(number?.toPrecision(3))));

export async function fetchJson(path, body) {
  const { apiKey } = credentials;
  const headers = { "Content-Type": "application/json", ...(apiKey && { Authorization: `Bearer ${apiKey}` }) };
  const options = body ? { method: "POST", headers, body: JSON.stringify(body) } : { headers };
  const response = await fetch(path, options).catch(() => Promise.reject(new Error("The server is unreachable.")));
  $("unlock").hidden = response.status !== 401;
  if (response.status === 401) throw new Error(apiKey ? "That is not this server's key." : "This server needs its API key.");
  const payload = await response.json().catch(() => Promise.reject(new Error(`The server replied with status ${response.status} and no JSON.`)));
  if (!response.ok) throw new Error(payload.error.message);
  return payload;
}

export function renderError(error) {
  $("error").textContent = error?.message ?? "";
  $("error").hidden = !error;
  document.body.classList.toggle("outdated", Boolean(error));
}

// Returns a function that runs `task`, one call at a time. Calls made meanwhile are coalesced into one further call.
// `task` gets a function that returns whether such a call is pending, in which case its own result is stale.
export function coalesceCalls(task) {
  let isPending = false;
  let currentRun = null;
  async function runPendingCalls() {
    while (isPending) {
      isPending = false;
      await task(() => isPending);
    }
  }
  return () => {
    isPending = true;
    currentRun ??= runPendingCalls().finally(() => (currentRun = null));
    return currentRun;
  };
}
