// Builds elements. Strings only ever become text nodes.

/**
 * @param {string} tag
 * @param {string} className
 * @param {...(Node | string)} children
 */
export function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

/**
 * @param {string} className
 * @param {() => void} action
 * @param {...(Node | string)} children
 */
export function button(className, action, ...children) {
  const element = /** @type {HTMLButtonElement} */ (make("button", className, ...children));
  element.addEventListener("click", action);
  return element;
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} id */
export function control(id) {
  return /** @type {HTMLInputElement} */ (byId(id));
}

/**
 * Returns the text, with each match in an element of its own.
 * @param {string} text
 * @param {RegExp | null} pattern Has one group, around all of it.
 */
export function marked(text, pattern, tag = "mark", className = "") {
  const pieces = pattern ? text.split(pattern) : [text];
  return pieces.map((piece, index) => (index % 2 ? make(tag, className, piece) : piece));
}

/** @param {[string, string][]} pairs */
export function terms(pairs) {
  return pairs.flatMap(([name, value]) => [make("dt", "", name), make("dd", "", value)]);
}

/** @param {number} micros */
export function seconds(micros) {
  return `${(micros / 1e6).toFixed(3)} s`;
}

/** @param {number} number */
export function grouped(number) {
  return number.toLocaleString("en");
}

export function switchTheme() {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
}
