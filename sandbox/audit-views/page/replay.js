// Plays a command's output back as it came. Escapes are shown, never obeyed.

import { byId, control, make, marked, seconds } from "./dom.js";
import { List } from "./list.js";
import { about, events, processes } from "./log.js";

const LINE_WIDTH = 400;
const ESCAPES = /(\\x1b\[[0-9;?]*[A-Za-z]|\\x[0-9a-f]{2}|\\u\{[0-9a-f]+\}|\\r)/;

/**
 * @typedef {{time: number, isError: boolean, text: string}} Piece
 * @typedef {{title: string, ending: string, began: number, length: number, pieces: Piece[]}} Recording
 */

/** The output of each command, by its number. */
function recordings() {
  /** @type {Map<number, Recording>} */
  const all = new Map();
  /** @type {(command: number, began: number) => Recording} */
  const of = (command, began) => {
    const found = all.get(command) ?? { title: `command ${command}`, ending: "", began, length: 0, pieces: [] };
    all.set(command, found);
    return found;
  };
  for (const { kind, seq, time, process, output } of events) {
    if (kind === "command.requested") {
      const { name, label, outcome, end } = processes[process];
      const length = end === null ? 0 : Math.max(0, events[end].time - time);
      Object.assign(of(seq, time), { title: `${name}: ${label}`, ending: outcome ?? "no end recorded", length });
    } else if (kind === "command.output_capped" && process >= 0) {
      of(events[processes[process].start ?? 0].seq, time).ending += "; the rest of its output was not kept";
    } else if (output) {
      const { pieces, began } = of(output[0], time);
      pieces.push({ time: Math.max(time - began, pieces.at(-1)?.time ?? 1), isError: output[1], text: output[2] });
    }
  }
  for (const [command, isError, text] of about.tails) {
    const { pieces } = of(command, 0);
    pieces.push({ time: pieces.at(-1)?.time ?? 1, isError, text });
  }
  for (const recording of all.values()) recording.length = Math.max(recording.length, recording.pieces.at(-1)?.time ?? 0);
  return all;
}

export class Replay {
  #recordings = recordings();
  /** @type {Piece[]} */
  #pieces = [];
  /** @type {Piece[][]} */
  #lines = [];
  #clock = 0;
  #length = 0;
  #frame = 0;
  #screen = new List(byId("screen"), (index) => this.#row(index));

  constructor() {
    for (const [command, { title }] of this.#recordings) byId("command").append(new Option(title, String(command)));
    byId("command").addEventListener("change", () => this.open(Number(control("command").value)));
    byId("scrubber").addEventListener("input", () => this.#seek(Number(control("scrubber").value)));
    byId("play").addEventListener("click", () => this.toggle());
    byId("back").addEventListener("click", () => this.step(-1));
    byId("forward").addEventListener("click", () => this.step(1));
    const all = [...this.#recordings];
    this.open((all.find(([, { pieces }]) => pieces.length > 0) ?? all[0])?.[0]);
  }

  /**
   * @param {number} command
   * @param {number} time In the log's time.
   */
  open(command, time = Infinity) {
    const { ending = "", began = 0, length = 0, pieces = [] } = this.#recordings.get(command) ?? {};
    this.pause();
    [this.#pieces, this.#length, this.#lines] = [pieces, length, []];
    let room = 0;
    for (const piece of pieces) {
      for (const [text] of piece.text.matchAll(new RegExp(`[^\n]{1,${LINE_WIDTH}}\n?|\n`, "gu"))) {
        if (room <= 0) {
          this.#lines.push([]);
          room = LINE_WIDTH;
        }
        this.#lines.at(-1)?.push({ ...piece, text: text.replace("\n", "") });
        room = text.endsWith("\n") ? 0 : room - text.length;
      }
    }
    control("command").value = String(command);
    control("scrubber").max = String(length);
    byId("ending").textContent = ending;
    this.#seek(Math.max(1, time - began));
  }

  toggle() {
    if (this.#frame) return this.pause();
    if (this.#clock >= this.#length) this.#seek(0);
    byId("play").textContent = "Pause";
    let last = performance.now();
    const tick = () => {
      const now = performance.now();
      this.#seek(this.#clock + (now - last) * 1000 * Number(control("speed").value));
      last = now;
      if (this.#clock >= this.#length) this.pause();
      else this.#frame = requestAnimationFrame(tick);
    };
    this.#frame = requestAnimationFrame(tick);
  }

  pause() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    byId("play").textContent = "Play";
  }

  /** @param {number} direction */
  step(direction) {
    this.pause();
    this.#seek(direction > 0
      ? this.#pieces.find(({ time }) => time > this.#clock)?.time ?? this.#length
      : this.#pieces.findLast(({ time }) => time < this.#clock)?.time ?? 0);
  }

  /** @param {number} time */
  #seek(time) {
    this.#clock = Math.min(time, this.#length);
    control("scrubber").value = String(this.#clock);
    byId("clock").textContent = byId("scrubber").ariaValueText = `${seconds(this.#clock)} / ${seconds(this.#length)}`;
    const shown = this.#lines.findLastIndex(([first]) => first.time <= this.#clock) + 1;
    this.#screen.reset(shown, shown - 1);
  }

  /** @param {number} index */
  #row(index) {
    const pieces = this.#lines[index].filter(({ time }) => time <= this.#clock);
    const spans = pieces.map(({ isError, text }) => make("span", isError ? "stderr" : "", ...marked(text, ESCAPES, "span", "escape")));
    return make("div", "row", ...spans);
  }
}
