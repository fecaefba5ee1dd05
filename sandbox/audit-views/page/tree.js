// The process tree, with each process's lifetime beside it.

import { byId, control, grouped, make, marked } from "./dom.js";
import { List } from "./list.js";
import { duration, events, processes } from "./log.js";

const DEEPEST_INDENT = 20;

export class Tree {
  /** @type {RegExp | null} */
  pattern = null;
  /** The places in `processes` of the rows shown. @type {number[]} */
  #shown = [];
  #folded = new Uint8Array(processes.length);
  #parents = new Int32Array(processes.length);

  /** @param {(place: number) => void} onSelect */
  constructor(onSelect) {
    /** @type {number[]} */
    const path = [];
    processes.forEach(({ depth }, place) => {
      path[depth] = place;
      this.#parents[place] = path[depth - 1] ?? -1;
    });
    this.list = new List(byId("nodes"), (index) => this.#row(this.#shown[index]), (index) => onSelect(this.#shown[index]));
    byId("nodes").addEventListener("keydown", (event) => this.#onKey(event));
    byId("failed").addEventListener("change", () => this.update());
    ["expand", "collapse"].forEach((id, isFolded) => byId(id).addEventListener("click", () => {
      this.#folded.fill(isFolded);
      this.update();
    }));
  }

  /** Shows the processes that match, and their ancestors. */
  update(selected = this.#shown[this.list.selected]) {
    const [onlyFailed, wanted] = [control("failed").checked, new Uint8Array(processes.length)];
    for (let place = processes.length - 1; place >= 0; place--) {
      const { name, label, failed } = processes[place];
      if ((failed || !onlyFailed) && (this.pattern?.test(`${name} ${label}`) ?? true)) wanted[place] = 1;
      if (wanted[place] && this.#parents[place] >= 0) wanted[this.#parents[place]] = 1;
    }
    this.#shown = [];
    let foldDepth = Infinity;
    processes.forEach(({ depth }, place) => {
      if (depth > foldDepth || !wanted[place]) return;
      foldDepth = this.#folded[place] ? depth : Infinity;
      this.#shown.push(place);
    });
    byId("node-count").textContent = `${grouped(this.#shown.length)} of ${grouped(processes.length)}`;
    this.list.reset(this.#shown.length, this.#shown.indexOf(selected));
  }

  /** @param {number} place */
  reveal(place) {
    for (let above = this.#parents[place]; above >= 0; above = this.#parents[above]) this.#folded[above] = 0;
    this.update(place);
  }

  /** @param {number} place */
  #hasChildren(place) {
    return this.#parents[place + 1] === place;
  }

  /** @param {KeyboardEvent} event */
  #onKey({ key }) {
    const place = this.#shown[this.list.selected];
    if (place === undefined || (key !== "ArrowLeft" && key !== "ArrowRight")) return;
    const fold = Number(key === "ArrowLeft");
    if (this.#hasChildren(place) && this.#folded[place] !== fold) {
      this.#folded[place] = fold;
      this.update();
    } else if (fold && this.#parents[place] >= 0) {
      this.list.select(this.#shown.indexOf(this.#parents[place]));
    }
  }

  /** @param {number} place */
  #row(place) {
    const { name, label, observer, outcome, failed, start, end, depth } = processes[place];
    const family = name.startsWith("#") ? "program" : "command";
    const indent = make("span", "indent");
    indent.style.width = `${Math.min(depth, DEEPEST_INDENT) * 18}px`;
    const fold = make("span", "fold", this.#hasChildren(place) ? (this.#folded[place] ? "▸" : "▾") : "");
    fold.addEventListener("click", (event) => {
      event.stopPropagation();
      this.#folded[place] ^= 1;
      const { scrollTop } = this.list.view;
      this.update();
      this.list.view.scrollTop = scrollTop;
    });
    const [from, to] = [start === null ? 0 : events[start].time, end === null ? duration : events[end].time];
    const life = make("span", failed ? "bad" : family);
    life.style.marginLeft = `min(${(from / duration) * 100}%, 100% - 2px)`;
    life.style.width = `${((to - from) / duration) * 100}%`;
    const row = make(
      "div", "row",
      make("span", `by ${observer}`, observer), indent, fold,
      make("span", `name ${family}`, depth > DEEPEST_INDENT ? `(depth ${depth}) ${name}` : name),
      make("span", "what", ...marked(label, this.pattern)),
      make("span", failed ? "outcome bad" : "outcome", outcome ?? "no end recorded"),
      make("span", "lifetime", life),
    );
    row.ariaLevel = String(depth + 1);
    if (this.#hasChildren(place)) row.ariaExpanded = String(!this.#folded[place]);
    return row;
  }
}
