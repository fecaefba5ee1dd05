// Headless Chromium, which asks nothing of the network by itself.

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { chromium } from "playwright-core";

const executablePath = process.env.PATH.split(":").map((folder) => `${folder}/chromium`).find(existsSync);
assert(executablePath, "chromium is not on PATH; tests/fixtures/browser installs it");
const args = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"];
export const browser = await chromium.launch({ executablePath, args });
