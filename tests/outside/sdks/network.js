// A project's own secrets and a sandbox's network, with the SDK for JavaScript.

import assert from "node:assert/strict";
import { test } from "node:test";
import { Sandbox, Secret } from "e2b";

// Without these the SDK would dial E2B's cloud.
assert.match(process.env.E2B_API_URL, /^http:\/\/127\.0\.0\.1:/);
assert.equal(process.env.E2B_SANDBOX_URL, process.env.E2B_API_URL);

// The server greets a friend when it is shown "Bearer the-" and this.
const VALUE = "operators-secret";

test("a secret is created, listed, updated and destroyed", async () => {
  const made = await Secret.create("Life", VALUE, { metadata: { team: "a" } });
  assert.deepEqual([made.name, made.version, made.metadata], ["life", 1, { team: "a" }]);
  assert.deepEqual(await Secret.list().nextItems(), [await Secret.getInfo(made.secretId)]);
  assert.equal((await Secret.update("life", "second")).version, 2);
  assert.deepEqual([await Secret.destroy("life"), await Secret.exists("life")], [true, false]);
});

test("an update opens a host and has a secret sent to it", async (context) => {
  await Secret.create("key", VALUE);
  const sandbox = await Sandbox.create({ allowInternetAccess: false });
  context.after(() => sandbox.kill());
  const call = () => sandbox.commands.run("curl -sS https://api.example.com/");
  await assert.rejects(call(), { name: "CommandExitError" });

  const headers = { Authorization: `Bearer the-${Secret.fill("key")}` };
  const rules = { "api.example.com": [{ transform: { headers } }] };
  await sandbox.updateNetwork({ allowOut: ["api.example.com"], rules });
  assert.equal((await call()).stdout, "hello, friend");
  assert.deepEqual((await sandbox.getInfo()).network.rules, rules);
});
