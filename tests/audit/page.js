// Usage: node page.js CHECK PAGE. Drives an exported page in Chromium.

import assert from "node:assert/strict";
import { pathToFileURL } from "node:url";
import { browser } from "./browser.js";

const page = await browser.newPage({ viewport: { width: 1400, height: 1000 }, offline: true });
page.setDefaultTimeout(120_000);

const text = (selector) => page.locator(selector).innerText();
const rows = (list) => page.locator(`${list} .row`).allTextContents();
const matches = async () => Number((await text("#matches")).split(" ")[0].replace(",", ""));
const press = async (...keys) => {
  for (const key of keys) await page.keyboard.press(key);
};

const checks = {
  async story() {
    assert.match(await text("#verdict"), /^Intact/);
    assert.deepEqual(await page.locator("#tiles b").allTextContents(), ["1", "1", "1", "1", "1"]);
    assert.match(await text("#findings .item >> nth=0"), /LEAK.*MODEL_KEY/);
    assert.match(await text("#panels"), /10400 tokens in.*fix\.patch/s);

    await page.click("#tiles >> text=Denials");
    assert.match((await rows("#events")).join("\n"), /^[^\n]*DENIED lookup of paste.example.net[^\n]*$/);
    await press("ArrowDown");
    assert.match(await text("#details"), /The host observed this.*no rule allows it/s);
    await press("Escape", "Escape");
    const all = await matches();
    await page.click("#families .model");
    await page.click("#families .secret");
    assert.equal(await matches(), 6);
    await page.selectOption("#observer", "guest");
    assert.equal(await matches(), 0);
    await page.click("#reset");
    await press("/", ..."X-API-");
    assert.equal(await matches(), 2);
    await page.fill("#search", "9f86d081");
    assert.equal(await matches(), 9);
    await page.click("#reset");
    await page.dragAndDrop("#strip", "#strip", { sourcePosition: { x: 0, y: 30 }, targetPosition: { x: 600, y: 30 } });
    assert(await matches() > 0 && await matches() < all);
    await page.click("#reset");
    await press("Home", "n", "n");
    assert.match(await text("#details"), /LEAK/);

    await press("3");
    const levels = () => page.locator("#nodes .row").evaluateAll((nodes) => nodes.map((node) => node.ariaLevel).join(""));
    assert.equal(await levels(), "1234312333");
    await press("ArrowDown", "ArrowLeft");
    assert.equal(await levels(), "112333");
    await page.fill("#search", "curl");
    assert.equal(await levels(), "123");
    await page.click("#nodes .row >> nth=2");
    await page.click("text=Only this process");
    assert.equal(await matches(), 2);

    await press("1");
    await page.click("#commands .item >> nth=1");
    const whole = ["$ pytest -q", "\\x1b[31m1 failed\\x1b[0m, 41 passed", "$ pytest -q", "42 passed", "Fixed ✓",
      "curl: (6) Could not resolve host: paste.example.net", "Cut \\xe2"];
    assert.deepEqual(await rows("#screen"), whole);
    await page.fill("#scrubber", "0");
    assert.deepEqual(await rows("#screen"), []);
    await press("ArrowRight");
    assert.deepEqual(await rows("#screen"), whole.slice(0, 2));
    await page.selectOption("#speed", "16");
    await page.click("#play");
    await page.waitForSelector("#screen >> text=Cut");

    const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
    const light = await background();
    await page.click("#theme");
    assert.notEqual(await background(), light);
  },

  async hostile() {
    const spelt = "<svg onload=window.pwned=1>\\x1b]0;t\\x07\\x1b[2J\\u{9b}\\u{202e}";
    const inspect = async () => {
      assert.equal(await page.locator("img, svg").count(), 0);
      assert.equal(await page.evaluate(() => window.pwned), undefined);
      assert.doesNotMatch(await text("body"), /[^\P{Cc}\n\t]|[\u202e\ufffd]/u);
    };
    assert.match(await text("#verdict"), /^TAMPERED: record 6/);
    for (const [key, view] of [["1", "#summary"], ["3", "#processes"], ["4", "#screen"], ["2", "#timeline"]]) {
      await press(key);
      await page.waitForSelector(`${view} >> text=onload`);
      assert((await text(view)).includes(spelt), view);
      await inspect();
    }
    for (let left = await matches(); left > 0; left--) {
      await press("ArrowDown");
      await inspect();
    }
    assert.match(await page.textContent("#ending"), /its output was not kept/);
    assert.match(await text("#details"), /no signature holds.*line\\xff/s);
    await page.fill("#search", "</script><!--<img");
    assert(await page.locator("mark").count() > 10);
    await inspect();
  },

  async large() {
    for (const [key, list, last] of [["2", "#events", /sandbox\.ended/], ["3", "#nodes", /unit-50000\.c/]]) {
      await press(key, "End");
      assert.match((await rows(list)).at(-1), last);
    }
    await press("4");
    await page.click("#forward");
    assert.equal((await rows("#screen")).at(-1), "built 50000");
    await press("2");
    assert(await matches() > 100_000);
    assert(await page.locator("*").count() < 1500);
    await page.fill("#search", "unit-43210.c");
    assert.match((await rows("#events")).join("\n"), /^[^\n]*#43210 cc[^\n]*$/);
  },
};

const [name, path] = process.argv.slice(2);
const url = pathToFileURL(path).href;
const problems = [];
page.on("pageerror", (error) => problems.push(error));
page.on("console", (message) => problems.push(message.text()));
page.on("request", (request) => request.url() === url || problems.push(request.url()));
try {
  await page.goto(url);
  assert.deepEqual(problems, []);
  await checks[name]();
  assert.deepEqual(problems, []);
  await assert.rejects(page.evaluate(() => (document.body.innerHTML = "<b>")), /TrustedHTML/);
} finally {
  await browser.close();
}
