// Signs in and out, keeps the list fresh, and joins it to the timeline and the keyboard.

import { byId, control, make, switchTheme } from "../dom.js";
import { Refusal, ask, delay, hasKey, keepKey } from "./api.js";
import { Feed } from "./feed.js";
import { Fleet, moment, sizeOf } from "./fleet.js";

const REFRESH_AFTER = 2000;

/** What takes the keyboard at each key. @type {Record<string, string>} */
const SHORTCUTS = { s: "sandboxes", e: "events", n: "events", "/": "search", Escape: "events" };

const feed = new Feed(signOut);
const fleet = new Fleet(choose);
let session = new AbortController();
let chosen = "";

/** @param {boolean} isIn */
function showRoom(isIn) {
  byId("door").hidden = isIn;
  for (const id of ["room", "leave", "keys"]) byId(id).hidden = !isIn;
  byId(isIn ? "sandboxes" : "key").focus();
}

/** @param {string} words */
function warn(words) {
  Object.assign(byId("trouble"), { textContent: words, hidden: !words });
}

async function signIn() {
  session.abort();
  const { signal } = (session = new AbortController());
  while (!signal.aborted) {
    try {
      /** @type {import("./fleet.js").Overview} */
      const overview = await (await ask("overview", signal)).json();
      warn("");
      byId("project").textContent = overview.project;
      fleet.draw(overview);
      if (byId("room").hidden) {
        showRoom(true);
        choose(linkedLog());
      }
      describe();
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof Refusal && error.status === 401) return signOut(error.message);
      warn(error instanceof Refusal ? error.message : "The daemon does not answer");
    }
    do await delay(REFRESH_AFTER); while (document.hidden && !signal.aborted);
  }
}

/** Leaves nothing of the project's in the page. */
function signOut(why = "") {
  session.abort();
  keepKey(null);
  fleet.draw({ project: "", sandboxes: [], left_out: 0, pools: [] });
  show("");
  for (const id of ["project", "details"]) byId(id).replaceChildren();
  warn("");
  byId("refusal").textContent = why && `${why[0].toUpperCase()}${why.slice(1)}.`;
  showRoom(false);
}

function linkedLog() {
  return /^#([0-9a-f]{24})$/.exec(location.hash)?.[1] ?? "";
}

/** @param {string} log */
function choose(log) {
  history.replaceState(null, "", log ? `#${log}` : location.pathname);
  if (log !== chosen) show(log);
}

/** @param {string} log */
function show(log) {
  chosen = log;
  [byId("nothing").hidden, byId("log").hidden] = [log !== "", log === ""];
  fleet.mark(log);
  feed.open(log);
  describe();
}

function describe() {
  const sandbox = fleet.find(chosen);
  const title = sandbox?.sandbox ?? chosen;
  const traits = make("p", "");
  if (sandbox) {
    const { template, started_at, ends_at, metadata = [] } = sandbox;
    const times = [`started ${moment(started_at)}`, ...(ends_at ? [`times out ${moment(ends_at)}`] : [])];
    traits.append([template, ...sizeOf(sandbox), ...times].join(" · "), ...metadata.map((pair) => make("code", "", pair.join("="))));
  }
  // What a person has selected, to copy it, must outlast a refresh.
  if (byId("title").textContent !== title) byId("title").textContent = title;
  if (byId("traits").textContent !== traits.textContent) byId("traits").replaceChildren(...traits.childNodes);
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || byId("room").hidden || target instanceof HTMLSelectElement) return;
  if (target === byId("search")) {
    if (["Enter", "ArrowDown", "Escape"].includes(key)) byId("events").focus();
  } else if (Object.hasOwn(SHORTCUTS, key)) {
    event.preventDefault();
    byId(SHORTCUTS[key]).focus();
    if (key === "n") feed.nextConcern();
    if (key === "Escape") feed.follow();
  }
}

byId("door").addEventListener("submit", (event) => {
  event.preventDefault();
  keepKey(control("key").value.trim());
  control("key").value = "";
  signIn();
});
byId("leave").addEventListener("click", () => signOut());
byId("theme").addEventListener("click", switchTheme);
document.addEventListener("keydown", onKey);
addEventListener("hashchange", () => byId("room").hidden || choose(linkedLog()));
if (hasKey()) signIn();
else showRoom(false);
