// Events over time, as stacked bars. Dragging across them chooses a span.

import { make } from "./dom.js";
import { CONCERNS, FAMILIES } from "./kinds.js";
import { duration } from "./log.js";

const BAR_WIDTH = 7;
const MARKS_HEIGHT = 12;

export class Strip {
  /** @type {import("./log.js").LogEvent[]} */
  events = [];
  /** @type {[number, number] | null} */
  span = null;
  /** @type {number | null} */
  cursor = null;

  /**
   * @param {HTMLCanvasElement} canvas
   * @param {() => void} onSpan
   * @param {(time: number) => void} onPoint
   */
  constructor(canvas, onSpan, onPoint) {
    this.canvas = canvas;
    /** @param {number} x */
    const timeAt = (x) => Math.max(0, Math.min(1, x / canvas.clientWidth)) * duration;
    let [anchor, isDragging] = [0, false];
    canvas.addEventListener("pointerdown", (event) => {
      [anchor, isDragging] = [event.offsetX, false];
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", ({ pointerId, offsetX }) => {
      if (!canvas.hasPointerCapture(pointerId) || Math.abs(offsetX - anchor) < 4) return;
      isDragging = true;
      this.span = [timeAt(Math.min(anchor, offsetX)), timeAt(Math.max(anchor, offsetX))];
      this.draw();
    });
    canvas.addEventListener("pointerup", () => (isDragging ? onSpan() : onPoint(timeAt(anchor))));
    new ResizeObserver(() => this.draw()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
  }

  draw() {
    const { canvas } = this;
    const { clientWidth: width, clientHeight: height } = canvas;
    const pen = canvas.getContext("2d");
    if (!pen || width === 0) return;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    pen.scale(devicePixelRatio, devicePixelRatio);

    const families = Object.keys(FAMILIES);
    const bars = Array.from({ length: Math.max(1, Math.floor(width / BAR_WIDTH)) }, () => ({ total: 0, tone: "", counts: families.map(() => 0) }));
    for (const { time, family, concern } of this.events) {
      const bar = bars[Math.min(bars.length - 1, Math.floor((time / duration) * width / BAR_WIDTH))];
      bar.total++;
      bar.counts[families.indexOf(family)]++;
      if (concern && bar.tone !== "bad") bar.tone = CONCERNS[concern].tone;
    }
    const colours = Object.fromEntries([...families, "bad", "warn"].map((name) => [name, this.#colour(name)]));
    const most = Math.max(...bars.map((bar) => bar.total));
    bars.forEach(({ total, tone, counts }, index) => {
      // Heights go by the square root, or a burst would flatten all else.
      const unit = total && (Math.sqrt(total / most) * (height - MARKS_HEIGHT)) / total;
      let y = height;
      counts.forEach((count, family) => {
        pen.fillStyle = colours[families[family]];
        pen.fillRect(index * BAR_WIDTH, (y -= count * unit), BAR_WIDTH - 1, count * unit);
      });
      if (!tone) return;
      pen.fillStyle = colours[tone];
      pen.fill(new Path2D(`M${index * BAR_WIDTH - 2} 1 h10 l-5 8 z`));
    });

    pen.fillStyle = colours.command;
    if (this.cursor !== null) pen.fillRect((this.cursor / duration) * (width - 1), 0, 1, height);
    if (this.span) {
      const [from, to] = this.span.map((time) => (time / duration) * width);
      pen.globalAlpha = 0.18;
      pen.fillRect(from, 0, to - from, height);
    }
  }

  /** @param {string} className */
  #colour(className) {
    const probe = this.canvas.appendChild(make("span", `name ${className}`));
    const { color } = getComputedStyle(probe);
    probe.remove();
    return color;
  }
}
