// The first view: whether the log can be believed, and what in it needs a look.

import { button, byId, grouped, make, seconds, terms } from "./dom.js";
import { CONCERNS } from "./kinds.js";
import { about, events, processes } from "./log.js";

const MOST_ITEMS = 50;

/**
 * @param {HTMLElement[]} items
 * @param {number} leftOut
 * @param {string} ifNone
 */
function itemList(items, leftOut, ifNone, id = "") {
  const note = items.length === 0 ? ifNone : leftOut > 0 && `${grouped(leftOut)} more are in the timeline.`;
  const list = id ? byId(id) : make("div", "");
  list.append(...items, ...(note ? [make("p", "", note)] : []));
  return list;
}

function drawVerdict() {
  const { sandbox, report, verdict, unreadable } = about;
  const word = report?.verdict ?? "not verified";
  const tone = { intact: "good", tampered: "bad" }[word] ?? "warn";
  document.title = `Audit log of ${sandbox ?? "an unknown sandbox"}`;
  byId("sandbox").textContent = sandbox;
  byId("seal").textContent = word[0].toUpperCase() + word.slice(1);
  byId("seal").title = byId("verdict-text").textContent = verdict;
  for (const id of ["seal", "verdict"]) byId(id).classList.add(tone);
  byId("verdict-note").textContent = [
    unreadable > 0 ? `Lines that are not records were left out: ${grouped(unreadable)}.` : "",
    "As checked when this page was made. For proof, run “bellglass audit verify” on the log itself.",
  ].join(" ");
}

/**
 * @param {object} go
 * @param {(event: import("./log.js").LogEvent) => void} go.toEvent
 * @param {(concern: string) => void} go.toConcern
 * @param {(text: string) => void} go.toSearch
 * @param {(command: number) => void} go.toReplay
 */
export function drawSummary({ toEvent, toConcern, toSearch, toReplay }) {
  drawVerdict();
  byId("facts").append(...terms(about.facts));

  const findings = Object.entries(CONCERNS).flatMap(([concern, { title, tone }]) => {
    const found = events.filter((event) => event.concern === concern);
    const tile = button(found.length ? tone : "quiet", () => toConcern(concern), make("b", "", grouped(found.length)), title);
    tile.disabled = found.length === 0;
    byId("tiles").append(tile);
    return found.slice(0, MOST_ITEMS).map((event) =>
      button("item", () => toEvent(event), make("span", `badge ${tone}`, concern), make("code", "", event.summary), make("small", "", seconds(event.time))));
  });
  const concerns = events.filter((event) => event.concern).length;
  itemList(findings, concerns - findings.length, "No leaks, denials, gaps, limits or failures.", "findings");

  const requests = events.filter((event) => event.kind === "command.requested");
  const commands = requests.slice(0, MOST_ITEMS).map(({ seq, process }) => {
    const { label, outcome, failed } = processes[process];
    const ending = make("small", failed ? "bad" : "quiet", outcome ?? "no end recorded");
    return button("item", () => toReplay(seq), make("span", "badge command", "▸ replay"), make("code", "", label), ending);
  });
  itemList(commands, requests.length - commands.length, "None.", "commands");

  for (const { title, total, lines, left_out: leftOut } of about.panels) {
    const items = lines.map(({ name, detail, alarming }) =>
      button("item", () => toSearch(name), make("code", "", name), make("small", alarming ? "bad" : "quiet", detail)));
    const heading = make("h2", "", title, make("small", "", lines.length ? total : ""));
    byId("panels").append(make("article", "", heading, itemList(items, leftOut, "None.")));
  }
}
