// The list of events, and the filters above it.

import { button, byId, control, grouped, make, marked, seconds } from "./dom.js";
import { CONCERNS, FAMILIES } from "./kinds.js";
import { List } from "./list.js";
import { duration, events, isUntrusted, processes, subtreeEnd } from "./log.js";
import { Strip } from "./strip.js";

/** @typedef {import("./log.js").LogEvent} Shown */

export class Timeline {
  /** @type {RegExp | null} */
  pattern = null;
  /** The place of the process whose subtree is shown, or -1 for all. */
  root = -1;
  #shown = events;
  /** The chosen groups of events. None means all. @type {Set<string>} */
  #families = new Set();

  /** @param {(event: Shown) => void} onSelect */
  constructor(onSelect) {
    this.strip = new Strip(
      /** @type {HTMLCanvasElement} */ (byId("strip")),
      () => this.update(),
      (time) => this.list.select(Math.max(0, this.#shown.findLastIndex((event) => event.time <= time))),
    );
    this.list = new List(byId("events"), (index) => this.#row(this.#shown[index]), (index) => {
      this.strip.cursor = this.#shown[index].time;
      this.strip.draw();
      onSelect(this.#shown[index]);
    });
    for (const [family, title] of Object.entries(FAMILIES)) {
      const count = events.reduce((sum, event) => sum + Number(event.family === family), 0);
      const toggle = () => {
        if (!this.#families.delete(family)) this.#families.add(family);
        this.update();
      };
      if (count > 0) byId("families").append(button(family, toggle, title, make("small", "", grouped(count))));
    }
    for (const [concern, { title }] of Object.entries(CONCERNS)) byId("concern").append(new Option(title, concern));
    for (const id of ["concern", "observer"]) byId(id).addEventListener("change", () => this.update());
    byId("span").textContent = seconds(duration);
  }

  clear() {
    this.#families.clear();
    control("concern").value = control("observer").value = "";
    [this.root, this.strip.span] = [-1, null];
  }

  update(selected = this.#shown[this.list.selected]) {
    const { pattern, root, strip } = this;
    const [concern, observer, end] = [control("concern").value, control("observer").value, root < 0 ? 0 : subtreeEnd(root)];
    strip.events = events.filter((event) =>
      (this.#families.size === 0 || this.#families.has(event.family))
      && (!observer || event.by === observer)
      && (!concern || (concern === "any" ? event.concern : event.concern === concern))
      && (root < 0 || (event.process >= root && event.process < end))
      && (!pattern || [event.summary, event.kind, event.fields, event.output?.[2] ?? ""].some((text) => pattern.test(text))));
    const [from, to] = strip.span ?? [0, Infinity];
    this.#shown = strip.events.filter(({ time }) => time >= from && time <= to);

    for (const chip of byId("families").children) chip.ariaPressed = String(this.#families.has(chip.className));
    const span = strip.span ? `${seconds(from)} to ${seconds(to)}` : "Drag to choose a span";
    byId("scope").textContent = root < 0 ? span : `${span} · only ${processes[root].name} and its descendants`;
    byId("matches").textContent = `${grouped(this.#shown.length)} of ${grouped(events.length)}`;
    byId("reset").hidden = !(this.#families.size || observer || concern || root >= 0 || pattern || strip.span);
    strip.draw();
    this.list.reset(this.#shown.length, this.#shown.indexOf(selected));
  }

  nextConcern() {
    const next = this.#shown.findIndex((event, index) => event.concern && index > this.list.selected);
    const index = next < 0 ? this.#shown.findIndex((event) => event.concern) : next;
    if (index >= 0) this.list.select(index);
  }

  /** @param {Shown} event */
  #row(event) {
    const { seq, time, by, kind, family, concern, summary } = event;
    return make(
      "div", `row ${concern ? CONCERNS[concern].tone : ""} ${isUntrusted(event) ? "untrusted" : ""}`,
      make("span", "seq", String(seq)),
      make("span", "time", seconds(time)),
      make("span", `by ${by}`, by),
      make("span", `kind ${family}`, kind),
      make("span", "what", ...marked(summary, this.pattern)),
    );
  }
}
