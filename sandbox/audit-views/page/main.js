// Joins the views to each other, to the details pane and to the keyboard.

import { button, byId, control, make, switchTheme, terms } from "./dom.js";
import { provenance } from "./kinds.js";
import { about, events, isUntrusted, processes } from "./log.js";
import { Replay } from "./replay.js";
import { drawSummary } from "./summary.js";
import { Timeline } from "./timeline.js";
import { Tree } from "./tree.js";

/** Each view, and what takes the keyboard in it. @type {Record<string, string>} */
const VIEWS = { summary: "tab-summary", timeline: "events", processes: "nodes", replay: "screen" };
let currentView = "";

const timeline = new Timeline(showDetails);
const replay = new Replay();
const tree = new Tree((place) => {
  const { start, end } = processes[place];
  const event = start === null && end === null ? events.find(({ process }) => process === place) : events[start ?? end ?? 0];
  if (event) showDetails(event);
  else byId("details").hidden = true;
});

/** @param {string} view */
function show(view, takesFocus = true) {
  if (view !== currentView) byId("details").hidden = true;
  currentView = view;
  replay.pause();
  for (const name of Object.keys(VIEWS)) {
    byId(name).hidden = name !== view;
    byId(`tab-${name}`).ariaSelected = String(name === view);
  }
  if (view === "timeline") timeline.update();
  if (view === "processes") tree.update();
  if (takesFocus) byId(VIEWS[view]).focus();
}

/** @param {string} text */
function setSearch(text) {
  control("search").value = text;
  timeline.pattern = tree.pattern = text ? new RegExp(`(${text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i") : null;
}

/** @param {() => void} [filter] Sets the only filter that is to hold. */
function showTimeline(filter) {
  setSearch("");
  timeline.clear();
  filter?.();
  show("timeline");
}

/** @param {import("./log.js").LogEvent} event */
function toEvent(event) {
  showTimeline();
  timeline.list.select(event.index);
}

/**
 * @param {number} command
 * @param {number} [time]
 */
function toReplay(command, time) {
  show("replay");
  replay.open(command, time);
}

/** @param {import("./log.js").LogEvent} event */
function trust(event) {
  const source = provenance(event.by);
  if (!about.report) return `${source} The log was not verified.`;
  if (isUntrusted(event)) return "The log was tampered with, and no signature holds for this record.";
  return `${source} ${event.index < about.report.signed_through ? "A" : "No"} signature covers the record.`;
}

/** @param {import("./log.js").LogEvent} event */
function showDetails(event) {
  const { seq, micros, time, kind, family, summary, fields, hash, process, output } = event;
  const actions = make("div", "actions", button("", () => toEvent(event), "Show in context"));
  if (process >= 0) {
    const toTree = () => {
      setSearch("");
      control("failed").checked = false;
      show("processes");
      tree.reveal(process);
    };
    actions.append(button("", toTree, "Show in tree"), button("", () => showTimeline(() => (timeline.root = process)), "Only this process"));
  }
  if (output) actions.append(button("", () => toReplay(output[0], time), "Replay from here"));
  if (kind === "command.requested") actions.append(button("", () => toReplay(seq), "Replay"));

  const pairs = fields ? fields.split("\n").map((line) => /** @type {[string, string]} */ (line.split("\t"))) : [];
  if (output) pairs.push(["data", output[2]]);
  const close = button("", () => (byId("details").hidden = true), "×");
  close.ariaLabel = "Close";
  byId("details").replaceChildren(
    make("h2", family, kind, close),
    make("code", "", summary),
    make("p", "", trust(event)),
    actions,
    make("dl", "", ...terms(pairs)),
    make("dl", "", ...terms([["record", String(seq)], ["time", new Date(micros / 1000).toISOString()], ["hash", hash]])),
  );
  byId("details").hidden = false;
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (target === byId("search")) {
    if (key === "Enter" || key === "ArrowDown" || key === "Escape") byId(VIEWS[currentView]).focus();
    return;
  }
  if (target instanceof HTMLSelectElement) return;
  const view = Object.keys(VIEWS)[Number(key) - 1];
  const isReplaying = currentView === "replay";
  if (view) show(view);
  else if (key === "/") byId("search").focus();
  else if (key === "n") {
    show("timeline");
    timeline.nextConcern();
  } else if (key === "Escape" && !byId("details").hidden) byId("details").hidden = true;
  else if (key === "Escape" && currentView === "timeline") showTimeline();
  else if (isReplaying && key === " " && !(target instanceof HTMLButtonElement)) replay.toggle();
  else if (isReplaying && (key === "ArrowLeft" || key === "ArrowRight")) replay.step(key === "ArrowLeft" ? -1 : 1);
  else return;
  event.preventDefault();
}

drawSummary({
  toEvent,
  toReplay,
  toConcern: (concern) => showTimeline(() => (control("concern").value = concern)),
  toSearch: (text) => showTimeline(() => setSearch(text.replace(/… \(\+\d+ bytes\)$/, ""))),
});
for (const view of Object.keys(VIEWS)) byId(`tab-${view}`).addEventListener("click", () => show(view));
byId("reset").addEventListener("click", () => showTimeline());
byId("search").addEventListener("input", () => {
  setSearch(control("search").value);
  show(currentView === "processes" ? currentView : "timeline", false);
});
byId("theme").addEventListener("click", () => {
  switchTheme();
  timeline.strip.draw();
});
document.addEventListener("keydown", onKey);
show("summary", false);
