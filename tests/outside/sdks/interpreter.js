// `run_code` in the SDK for JavaScript.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { Sandbox } from "@e2b/code-interpreter";

// Without these the SDK would dial E2B's cloud.
assert.match(process.env.E2B_API_URL, /^http:\/\/127\.0\.0\.1:/);
assert.equal(process.env.E2B_SANDBOX_URL, process.env.E2B_API_URL);

const sandbox = await Sandbox.create({ timeoutMs: 600_000 });
after(() => sandbox.kill());

test("a cell has state, output, a table and an error", async () => {
  const first = await sandbox.runCode("import os, pandas; print(os.environ['A'])", { envs: { A: "é" } });
  assert.equal(first.logs.stdout.join(""), "é\n");
  const table = await sandbox.runCode("pandas.DataFrame({'a': [1, 2]})");
  assert.deepEqual(table.results[0].data, { a: [1, 2] });
  assert.equal((await sandbox.runCode("missing")).error.name, "NameError");
});

test("a context is made, listed, restarted and removed", async () => {
  const context = await sandbox.createCodeContext({ language: "bash", cwd: "/tmp" });
  const ids = async () => (await sandbox.listCodeContexts()).map(({ id }) => id);
  assert.deepEqual(await ids(), ["python", context.id]);
  await sandbox.runCode("cd /", { context });
  await sandbox.restartCodeContext(context);
  assert.deepEqual((await sandbox.runCode("pwd", { context })).logs.stdout, ["/tmp\n"]);
  await sandbox.removeCodeContext(context);
  assert.deepEqual(await ids(), ["python"]);
});
