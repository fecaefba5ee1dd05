// The project's sandboxes and warm pools, down the side.

import { byId, grouped, make } from "../dom.js";

/**
 * @typedef {{template: string, cpus: number, memory_mib: number}} Shape
 * @typedef {Partial<Shape> & {log: string, sandbox: string, state: string, template: string, started_at: string,
 *   ends_at?: string, metadata?: [string, string][]}} Sandbox
 * @typedef {Shape & {ready: number, wanted: number}} Pool
 * @typedef {{project: string, sandboxes: Sandbox[], left_out: number, pools: Pool[]}} Overview
 */

/** @type {Record<string, {title: string, tone: string}>} */
export const STATES = {
  running: { title: "Running", tone: "good" },
  paused: { title: "Paused", tone: "warn" },
  ended: { title: "Recently ended", tone: "quiet" },
};

/** @param {Partial<Shape>} shape */
export function sizeOf({ cpus, memory_mib }) {
  return cpus && memory_mib ? [`${cpus} ${cpus === 1 ? "CPU" : "CPUs"}`, `${grouped(memory_mib)} MiB`] : [];
}

/** @param {string} time In RFC 3339. */
export function moment(time) {
  return `${time.slice(0, 19).replace("T", "\u00a0")}\u00a0UTC`;
}

export class Fleet {
  /** The sandboxes, in the order shown. @type {Sandbox[]} */
  #all = [];
  #chosen = "";
  #view = byId("sandboxes");
  /** What is drawn, so that nothing moves under the pointer unless it has changed. */
  #drawn = "";

  /** @param {(log: string) => void} choose */
  constructor(choose) {
    this.choose = choose;
    this.#view.addEventListener("keydown", (event) => this.#move(event));
  }

  /** @param {string} log */
  find(log) {
    return this.#all.find((sandbox) => sandbox.log === log);
  }

  /** @param {Overview} overview */
  draw({ sandboxes, left_out, pools }) {
    byId("pools").replaceChildren(...(pools.length ? pools.map(poolRow) : [make("p", "", "There are none.")]));
    const drawn = JSON.stringify([sandboxes, left_out]);
    if (drawn === this.#drawn) return;
    const groups = Object.keys(STATES).map((state) => sandboxes.filter((sandbox) => sandbox.state === state));
    [this.#all, this.#drawn] = [groups.flat(), drawn];
    this.#view.replaceChildren(...Object.values(STATES).map(({ title }, index) => {
      const cards = groups[index].map((sandbox) => this.#card(sandbox));
      const group = make("div", "", make("div", "group", `${title} · ${grouped(cards.length)}`), ...cards);
      return Object.assign(group, { role: "group", ariaLabel: title });
    }));
    if (left_out) this.#view.append(make("p", "", `${grouped(left_out)} older ones are left out.`));
    this.mark(this.#chosen);
  }

  /** @param {string} log */
  mark(log) {
    const isNew = log !== this.#chosen;
    this.#chosen = log;
    this.#view.removeAttribute("aria-activedescendant");
    for (const card of this.#view.querySelectorAll(".card")) {
      card.ariaSelected = String(card.id === `log-${log}`);
      if (card.ariaSelected !== "true") continue;
      this.#view.setAttribute("aria-activedescendant", card.id);
      if (isNew) card.scrollIntoView({ block: "nearest" });
    }
  }

  /** @param {Sandbox} sandbox */
  #card(sandbox) {
    const { log, state, template, started_at } = sandbox;
    const traits = [template, ...(state === "ended" ? [moment(started_at)] : sizeOf(sandbox))];
    const card = make("div", `card ${STATES[state].tone}`, make("code", "", sandbox.sandbox), make("small", "", traits.join(" · ")));
    card.addEventListener("click", () => this.choose(log));
    return Object.assign(card, { id: `log-${log}`, role: "option" });
  }

  /** @param {KeyboardEvent} event */
  #move(event) {
    const step = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1, End: Infinity, Home: -Infinity }[event.key];
    if (event.key === "Enter") byId("events").focus();
    if (step === undefined || event.ctrlKey || event.metaKey || this.#all.length === 0) return;
    event.preventDefault();
    const place = this.#all.findIndex((sandbox) => sandbox.log === this.#chosen) + step;
    this.choose(this.#all[Math.max(0, Math.min(place, this.#all.length - 1))].log);
  }
}

/** @param {Pool} pool */
function poolRow(pool) {
  const { template, ready, wanted } = pool;
  const level = Object.assign(make("progress", ""), { max: Math.max(wanted, 1), value: ready, ariaHidden: "true" });
  return make("div", "pool", make("b", "", template), level, make("span", "", sizeOf(pool).join(" · ")), make("span", "", `${ready} of ${wanted} ready`));
}
