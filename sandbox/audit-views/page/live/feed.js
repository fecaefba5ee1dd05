// One log's timeline, as it grows. Only so much of a long one is held, and the rest is asked for anew.

import { button, byId, control, grouped, make, marked, terms } from "../dom.js";
import { CONCERNS, FAMILIES, familyOf, provenance } from "../kinds.js";
import { List } from "../list.js";
import { Refusal, ask, delay, messages } from "./api.js";

/**
 * Every string in a row is already inert.
 * @typedef {{offset: number, seq: number, time: string, by: string, kind: string, concern: string | null,
 *   summary: string, fields: [string, string][], hash: string}} Row
 */

/** How much of the log is held behind its newest record: twice what the daemon begins with. */
const HELD_BYTES = 8 << 20;
const RETRY_AFTER = 2000;

/** @type {Record<string, [string, string]>} */
const PHASES = {
  connecting: ["Connecting", "quiet"], running: ["Live", "good"], paused: ["Paused", "warn"],
  ended: ["Ended", "quiet"], earlier: ["An earlier part", "command"],
};

export class Feed {
  #log = "";
  /** @type {Row[]} */
  #rows = [];
  /** The rows that pass the filters. @type {Row[]} */
  #shown = [];
  /** The offset from which all records are held. */
  #start = 0;
  /** The offset before which an earlier part ends. @type {number | null} */
  #until = null;
  /** @type {RegExp | null} */
  #pattern = null;
  #reading = new AbortController();
  #list = new List(byId("events"), (index) => this.#row(this.#shown[index]), (index) => this.#explain(this.#shown[index]));

  /** @param {(why: string) => void} onBadKey */
  constructor(onBadKey) {
    this.onBadKey = onBadKey;
    for (const [family, title] of Object.entries(FAMILIES)) byId("family").append(new Option(title, family));
    for (const id of ["search", "family", "concerns"]) byId(id).addEventListener("input", () => this.#filter());
    byId("earlier").addEventListener("click", () => this.#turnTo(this.#start));
    byId("latest").addEventListener("click", () => this.#turnTo(null));
  }

  /**
   * Shows a log's end as it grows, or the part before `until`, or with no log nothing.
   * @param {string} log
   * @param {number | null} until
   */
  async open(log, until = null) {
    this.#reading.abort();
    const { signal } = (this.#reading = new AbortController());
    [this.#log, this.#until] = [log, until];
    this.#begin(0);
    while (log && !signal.aborted) {
      this.#say(...PHASES.connecting);
      try {
        if (await this.#read(signal)) return;
      } catch (error) {
        if (signal.aborted) return;
        if (error instanceof Refusal && error.status === 401) return this.onBadKey(error.message);
        if (error instanceof Refusal) this.#say(error.message, "bad");
        else this.#say(...PHASES.connecting);
        if (error instanceof Refusal && error.status < 429) return;
      }
      await delay(RETRY_AFTER);
    }
  }

  /** Closes the details, and keeps the newest record in view. */
  follow() {
    byId("details").hidden = true;
    this.#list.reset(this.#shown.length);
    this.#list.showEnd();
  }

  nextConcern() {
    const places = this.#shown.flatMap((row, index) => (row.concern ? [index] : []));
    if (places.length) this.#list.select(places.find((index) => index > this.#list.selected) ?? places[0]);
  }

  /** @param {number | null} until */
  #turnTo(until) {
    byId("events").focus();
    if (until === this.#until) this.follow();
    else this.open(this.#log, until);
  }

  /**
   * Says whether there will be no more.
   * @param {AbortSignal} signal
   */
  async #read(signal) {
    const query = this.#until === null ? "" : `?until=${this.#until}`;
    for await (const { start, rows, phase, done } of messages(await ask(`logs/${this.#log}${query}`, signal))) {
      signal.throwIfAborted();
      if (start !== undefined) this.#begin(start);
      if (rows?.length) this.#add(rows);
      if (phase || done) this.#say(...PHASES[this.#until === null ? (phase ?? "ended") : "earlier"]);
      if (done) return true;
    }
    return false;
  }

  /** @param {number} start */
  #begin(start) {
    [this.#rows, this.#start] = [[], start];
    this.#filter();
  }

  /** @param {Row[]} rows */
  #add(rows) {
    const oldest = rows[rows.length - 1].offset - HELD_BYTES;
    const isHeld = (/** @type {Row} */ row) => row.offset >= oldest;
    const stay = this.#shown.filter(isHeld);
    const dropped = this.#shown.length - stay.length;
    this.#start = Math.max(this.#start, oldest);
    this.#rows = this.#rows.concat(rows).filter(isHeld);
    this.#shown = stay.concat(this.#passing(rows.filter(isHeld)));
    this.#list.extend(this.#shown.length, dropped);
    this.#count();
  }

  #filter() {
    const text = control("search").value;
    this.#pattern = text ? new RegExp(`(${text.replace(/[^\w\s]/g, "\\$&")})`, "i") : null;
    this.#shown = this.#passing(this.#rows);
    this.follow();
    this.#count();
  }

  /** @param {Row[]} rows */
  #passing(rows) {
    const [pattern, family, concerns] = [this.#pattern, control("family").value, control("concerns").checked];
    return rows.filter(({ kind, concern, summary, fields }) =>
      (!family || familyOf(kind) === family)
      && (!concerns || concern)
      && (!pattern || [summary, kind, ...fields.map(([, value]) => value)].some((text) => pattern.test(text))));
  }

  #count() {
    const part = this.#rows[0]?.seq > 1 ? `, from No. ${grouped(this.#rows[0].seq)}` : "";
    byId("matches").textContent = `${grouped(this.#shown.length)} of ${grouped(this.#rows.length)}${part}`;
    byId("earlier").hidden = this.#start === 0;
  }

  /**
   * @param {string} words
   * @param {string} tone
   */
  #say(words, tone) {
    const badge = byId("phase");
    if (badge.textContent !== words) Object.assign(badge, { textContent: words, className: `badge ${tone}` });
  }

  /** @param {Row} row */
  #row({ seq, time, by, kind, concern, summary }) {
    const cells = [["seq", String(seq)], ["time", time.slice(11, 23)], [`by ${by}`, by], [`kind ${familyOf(kind)}`, kind]];
    const what = make("span", "what", ...marked(summary, this.#pattern));
    return make("div", `row ${concern ? CONCERNS[concern].tone : ""}`, ...cells.map(([name, text]) => make("span", name, text)), what);
  }

  /** @param {Row} row */
  #explain({ seq, time, by, kind, summary, fields, hash }) {
    const close = Object.assign(button("", () => (byId("details").hidden = true), "×"), { ariaLabel: "Close" });
    byId("details").replaceChildren(
      make("h2", familyOf(kind), kind, close),
      make("code", "", summary),
      make("p", "", provenance(by)),
      make("dl", "", ...terms([...fields, ["record", String(seq)], ["time", time], ["hash", hash]])),
    );
    byId("details").hidden = false;
  }
}
