// A list of any length, of which only the rows in view are elements.

import { make } from "./dom.js";

const ROW_HEIGHT = 24;
// Browsers cannot lay out much more. A longer list scrolls faster than its scroll bar.
const TALLEST = 8e6;

export class List {
  length = 0;
  selected = -1;
  #rows = make("div", "");
  #spacer = make("div", "", this.#rows);
  /** Where the list last scrolled to for its end, which a view that has since shrunk no longer shows. */
  #end = -1;

  /**
   * @param {HTMLElement} view
   * @param {(index: number) => HTMLElement} render
   * @param {(index: number) => void} [onSelect] Without it, rows cannot be selected.
   */
  constructor(view, render, onSelect) {
    this.view = view;
    this.render = render;
    this.onSelect = onSelect;
    view.append(this.#spacer);
    view.addEventListener("scroll", () => this.draw());
    new ResizeObserver(() => this.draw()).observe(view);
    if (onSelect) view.addEventListener("keydown", (event) => this.#move(event));
  }

  /** @param {number} length */
  reset(length, selected = -1) {
    this.#resize(length, selected);
    this.reveal(Math.max(selected, 0));
  }

  /**
   * Lengthens the list. If its end was in view it stays so, unless a row is selected.
   * @param {number} length
   * @param {number} dropped How many rows have gone from its start.
   */
  extend(length, dropped) {
    const { view } = this;
    const top = view.scrollTop;
    const follows = this.selected < 0 && (top === this.#end || view.scrollHeight - top - view.clientHeight < ROW_HEIGHT);
    this.#resize(length, Math.max(-1, this.selected - dropped));
    if (follows) return this.showEnd();
    this.#end = -1;
    view.scrollTop = top - dropped * ROW_HEIGHT;
    this.draw();
  }

  showEnd() {
    this.view.scrollTop = this.view.scrollHeight;
    this.#end = this.view.scrollTop;
    this.draw();
  }

  /**
   * @param {number} length
   * @param {number} selected
   */
  #resize(length, selected) {
    this.length = length;
    this.selected = selected;
    this.view.classList.toggle("empty", length === 0);
    this.#spacer.style.height = `${Math.min(length * ROW_HEIGHT, TALLEST)}px`;
  }

  /** @param {number} index */
  select(index) {
    if (this.length === 0) return;
    this.selected = Math.max(0, Math.min(index, this.length - 1));
    this.onSelect?.(this.selected);
    this.reveal(this.selected);
  }

  /** @param {number} index */
  reveal(index) {
    const { view } = this;
    const [top, scale] = [index * ROW_HEIGHT, this.#scale()];
    const lowest = top + ROW_HEIGHT - view.clientHeight;
    const distance = Math.max(view.scrollTop * scale - top, lowest - view.scrollTop * scale);
    // A row that is far away comes to the middle, so that its neighbours show.
    const goal = distance > 2 * ROW_HEIGHT ? (top + lowest) / 2 : Math.min(top, Math.max(lowest, view.scrollTop * scale));
    if (distance > 0) view.scrollTop = goal / scale;
    this.draw();
  }

  draw() {
    const { view } = this;
    const top = view.scrollTop * this.#scale();
    const first = Math.floor(top / ROW_HEIGHT);
    const end = Math.min(this.length, first + Math.ceil(view.clientHeight / ROW_HEIGHT) + 1);
    const rows = [];
    view.removeAttribute("aria-activedescendant");
    for (let index = first; index < end; index++) {
      const row = this.render(index);
      if (this.onSelect) {
        row.id = `${view.id}-${index}`;
        row.role = view.role === "tree" ? "treeitem" : "option";
        row.ariaSelected = String(index === this.selected);
        row.addEventListener("click", () => this.select(index));
        if (index === this.selected) view.setAttribute("aria-activedescendant", row.id);
      }
      rows.push(row);
    }
    this.#rows.style.transform = `translateY(${view.scrollTop - (top % ROW_HEIGHT)}px)`;
    this.#rows.replaceChildren(...rows);
  }

  #scale() {
    return Math.max(1, (this.length * ROW_HEIGHT - this.view.clientHeight) / (TALLEST - this.view.clientHeight));
  }

  /** @param {KeyboardEvent} event */
  #move(event) {
    const page = Math.floor(this.view.clientHeight / ROW_HEIGHT);
    const step = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity }[event.key];
    if (step === undefined || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    this.select(this.selected + step);
  }
}
