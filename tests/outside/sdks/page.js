// Drives the daemon's page in Chromium, while the SDK uses a real guest. Each test goes on from the last.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { appendFileSync } from "node:fs";
import { after, afterEach, test } from "node:test";
import { Sandbox } from "e2b";
import { browser } from "../../audit/browser.js";

const { BELLGLASS, BELLGLASS_HOME, E2B_API_URL, NEIGHBOURS_KEY, SCREENSHOTS } = process.env;
// Or else the SDK would dial E2B's cloud.
assert.match(`${E2B_API_URL} ${process.env.E2B_SANDBOX_URL}`, /^(http:\/\/127\.0\.0\.1:\d+) \1$/);

const HOSTILE = "<img src=x onerror=window.pwned=1></script>\u202e";
const SPELT = "<img src=x onerror=window.pwned=1></script>\\u{202e}";

const project = (...words) => execFileSync(BELLGLASS, ["project", ...words], { encoding: "utf8" }).trim();
const key = project("key", "default");
const sandbox = await Sandbox.create("minimal", { timeoutMs: 390_000, metadata: { task: HOSTILE } });

const page = await browser.newPage({ viewport: { width: 1400, height: 800 } });
page.setDefaultTimeout(90_000);
const problems = [];
page.on("pageerror", (error) => problems.push(error));
page.on("console", (message) => /status of 40[14]|ERR_INTERNET_DISC/.test(message.text()) || problems.push(message.text()));
page.on("request", (request) => {
  if (!request.url().startsWith(`${E2B_API_URL}/ui`) || request.url().includes("e2b_")) problems.push(request.url());
});
afterEach(() => assert.deepEqual(problems.splice(0), []));
after(() => browser.close());

const shows = (selector, words) => page.locator(selector).filter({ hasText: words }).first().waitFor();
const rows = () => page.locator("#events .row").allTextContents();
const numbers = async () => (await page.textContent("#matches")).match(/\d[\d,]*/g).map((it) => Number(it.replaceAll(",", "")));
const shoot = (name) => page.screenshot({ path: `${SCREENSHOTS}/ui-${name}.png` });

async function signIn(key) {
  await page.waitForSelector("#key:focus");
  await page.keyboard.insertText(key);
  await page.keyboard.press("Enter");
}

test("only a key lets a person in, and it is in no cookie", async () => {
  await page.goto(`${E2B_API_URL}/ui`);
  await signIn("é not a key");
  await shows("#refusal", "not valid");
  await shoot("door");
  await signIn(key);
  await shows("[aria-label=Running]", sandbox.sandboxId);
  assert.deepEqual(await page.context().storageState(), { cookies: [], origins: [] });
  const reported = page.waitForEvent("console");
  await assert.rejects(page.evaluate(() => (document.body.innerHTML = "<b>")), /TrustedHTML/);
  assert.deepEqual([(await reported).text()], problems.splice(0));
});

test("the timeline grows, and a guest's text stays text", async () => {
  await page.keyboard.press("ArrowDown");
  await shows("#phase", "Live");
  await sandbox.files.write("/tmp/notes.txt", "hello");
  await sandbox.commands.run("wget -q -O- http://paste.example.net; ls /tmp | wc -l");
  await sandbox.commands.run(`echo '${HOSTILE}'`);
  await shows("#events .row", SPELT);
  await shows("#traits", SPELT);
  assert.equal(await page.locator("img").count(), 0);
  assert.doesNotMatch(await page.innerText("body"), /\u202e/);
});

test("the keyboard finds concerns, and filters narrow the rows", async () => {
  // The first concerns are the SDK's requests for bash, which this template lacks.
  for (let left = 5; left > 0 && !(await page.textContent("#details")).includes("DENIED"); left--) await page.keyboard.press("n");
  await shows("#details", /DENIED lookup of paste.example.net.*The host observed this/s);
  await shoot("light");
  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const light = await background();
  await page.click("#theme");
  assert.notEqual(await background(), light);
  await page.keyboard.press("Escape");
  assert(await page.isHidden("#details"));
  await shoot("dark");

  await page.keyboard.type("/NOTES.txt");
  assert(await page.locator("#events mark").count() > 0);
  assert((await rows()).every((row) => row.includes("notes.txt")));
  await page.check("#concerns");
  assert.deepEqual(await rows(), []);
  await page.fill("#search", "");
  await page.selectOption("#family", "net");
  assert.match((await rows()).join("\n"), /^(.*DENIED.*\n?)+$/);
  await page.selectOption("#family", "");
  await page.uncheck("#concerns");
});

test("pools are shown as the daemon gives them", async () => {
  const pool = { template: "base", cpus: 2, memory_mib: 1024, ready: 3, wanted: 4 };
  await page.route("**/ui/overview", async (route) => {
    const json = await (await route.fetch()).json();
    await route.fulfill({ json: { ...json, pools: [...json.pools, pool] } });
  });
  await shows(".pool", /base.*2 CPUs · 1,024 MiB.*3 of 4 ready/);
  await page.setViewportSize({ width: 600, height: 800 });
  await shoot("narrow");
  await page.setViewportSize({ width: 1400, height: 800 });
  await page.unrouteAll({ behavior: "wait" });
});

test("it outlasts a lost connection and a reload, and follows a pause, a resume and the end", async () => {
  await page.context().setOffline(true);
  await shows("#trouble", "does not answer");
  await page.context().setOffline(false);
  await page.waitForSelector("#trouble", { state: "hidden" });
  await page.reload();
  await sandbox.pause();
  await shows("#phase", "Paused");
  await shows("[aria-label=Paused]", sandbox.sandboxId);
  await sandbox.connect();
  await shows("#phase", "Live");
  await sandbox.kill();
  await shows("#phase", "Ended");
  await shows("[aria-label='Recently ended']", sandbox.sandboxId);
  assert.match((await rows()).at(-1), /sandbox\.ended/);
});

test("of a huge log only a part is held, and the parts join up", async () => {
  const [, real] = await numbers();
  const record = (_, index) => `${JSON.stringify({
    seq: real + 1 + index, time: "2030-01-31T12:00:00Z", by: "host", type: "log.checkpoint", hash: "0".repeat(64),
  })}\n`;
  const grow = (from, to) => appendFileSync(`${BELLGLASS_HOME}/audit/${sandbox.sandboxId}.jsonl`,
    Array.from({ length: to }, record).slice(from).join(""));
  const reaches = (last) => shows("#events .seq", new RegExp(`^${last}$`));
  grow(0, 100_000);
  await page.reload();
  await reaches(real + 100_000);
  const [, held, first] = await numbers();
  assert(held < 30_000 && first + held - 1 === real + 100_000);
  await page.click("#earlier");
  await reaches(first - 1);
  await shows("#phase", "An earlier part");

  await page.click("#latest");
  await reaches(real + 100_000);
  grow(100_000, 160_000);
  await reaches(real + 160_000);
  assert((await numbers())[1] < 60_000);
  assert(await page.locator("*").count() < 500);
});

test("a revoked key is signed out, and another project sees nothing of the log", async () => {
  project("revoke", "default", key);
  await shows("#refusal", "not valid");
  assert(!(await page.content()).includes(sandbox.sandboxId));
  await signIn(NEIGHBOURS_KEY);
  await shows("#project", "neighbour");
  await shows("#phase", "the log was not found");
  assert.equal(await page.locator(".card, #events .row").count(), 0);
  await page.click("#leave");
  assert.equal(await page.evaluate(() => sessionStorage.length), 0);
});
