// The log, as html.rs embeds it. Every string in it is already inert.

import { familyOf } from "./kinds.js";

/**
 * @typedef {[command: number, isError: boolean, text: string]} Output
 * @typedef {[number, number, string, string, string | null, string, string, string, number | null, Output | null]} Row
 * @typedef {typeof events[number]} LogEvent
 * @typedef {{name: string, label: string, observer: string, outcome: string | null, failed: boolean,
 *   start: number | null, end: number | null, depth: number}} Process
 * @typedef {{name: string, detail: string, alarming: boolean}} Line
 * @typedef {{sandbox: string | null, verdict: string, unreadable: number, tails: Output[],
 *   report: {verdict: string, records: number, signed_through: number, last_hash: string} | null,
 *   facts: [string, string][],
 *   panels: {title: string, total: string, lines: Line[], left_out: number}[]}} About
 */

/** @param {string} name */
function embedded(name) {
  return [...document.querySelectorAll(`script.${name}`)].flatMap((block) => {
    block.remove();
    return JSON.parse(block.textContent);
  });
}

/** @type {About} */
export const about = embedded("about")[0];

/** The processes, each followed by its descendants. @type {(Process & {id: number})[]} */
export const processes = embedded("nodes").map(([id, node]) => Object.assign(node, { id }));
/** @type {number[]} */
const placeOfNode = new Array(processes.length);
processes.forEach((node, place) => (placeOfNode[node.id] = place));

let origin = NaN;
export const events = /** @type {Row[]} */ (embedded("events")).map((row, index) => {
  const [seq, micros, by, kind, concern, summary, fields, hash, node, output] = row;
  if (index === 0) origin = micros;
  return {
    index, seq, micros, by, kind, concern, summary, fields, hash, output,
    // A clock may have been set back.
    time: Math.max(0, micros - origin),
    family: familyOf(kind),
    process: node === null ? -1 : placeOfNode[node],
  };
});

export const duration = events.reduce((latest, event) => Math.max(latest, event.time), 1);

/**
 * Returns the place after a process's last descendant.
 * @param {number} place
 */
export function subtreeEnd(place) {
  let end = place + 1;
  while (end < processes.length && processes[end].depth > processes[place].depth) end++;
  return end;
}

/**
 * Returns whether a record is at or after the place where the chain breaks.
 * @param {LogEvent} event
 */
export function isUntrusted(event) {
  return about.report?.verdict === "tampered" && event.index >= about.report.signed_through;
}
