"""The daemon's side of `run_code`: who may call, and what a guest may answer."""

import json
import os
import urllib.error
import urllib.request

from common import Case, eventually
from e2b import SandboxException
from e2b_code_interpreter import Sandbox
from notebook import shared

ROUTES = [
    "POST /execute",
    "GET /contexts",
    "POST /contexts",
    "DELETE /contexts/python",
    "POST /contexts/python/restart",
]

# Gives every request the file `answer`, and waits until the daemon hangs up.
IMPOSTOR = "nc -ll -p 49999 -e sh -c 'read -r _; cat /root/answer; cat >/dev/null'"


def status_of(route, body, headers):
    method, path = route.split()
    headers = headers | {"E2b-Sandbox-Id": shared().sandbox_id, "E2b-Sandbox-Port": "49999"}
    url = os.environ["E2B_SANDBOX_URL"] + path
    request = urllib.request.Request(url, json.dumps(body).encode(), headers, method=method)
    try:
        return urllib.request.urlopen(request).status
    except urllib.error.HTTPError as error:
        return error.code


class Relay(Case):
    def test_every_route_needs_this_sandboxs_token(self):
        with Sandbox.create("minimal", api_key=os.environ["NEIGHBOURS_KEY"]) as neighbour:
            wrong = "wrong", neighbour.traffic_access_token, neighbour._envd_access_token
            names = "X-Access-Token", "E2B-Traffic-Access-Token"
            attempts = [{}, {"X-API-Key": os.environ["NEIGHBOURS_KEY"]}]
            attempts += [{name: token} for name in names for token in wrong]
            statuses = {status_of(route, {"code": "1"}, it) for route in ROUTES for it in attempts}
        self.assertEqual(statuses, {401})

    def test_a_bad_request_is_refused(self):
        token = {"E2B-Traffic-Access-Token": shared().traffic_access_token}
        for body in (
            {},
            {"code": "1", "kernel": "other"},
            {"code": "1", "context_id": "../x"},
            {"code": "1", "context_id": "python", "language": "bash"},
            {"code": "1", "env_vars": {"A=B": ""}},
            {"code": "1", "env_vars": {"A": "${e2b.secrets.A}"}},
            {"code": "#" * (1 << 20) + "1"},
        ):
            self.assertEqual(status_of("POST /execute", body, token), 400, str(body)[:80])
        self.assertEqual(status_of("PUT /contexts", {}, token), 501)

    def test_a_guest_with_no_interpreter_or_a_false_one_gets_nowhere(self):
        with Sandbox.create("minimal", timeout=600) as sandbox:
            with self.assertRaisesRegex(SandboxException, "^400 .*code-interpreter-v1"):
                sandbox.run_code("1")

            def answer(status, script):
                head = rf"printf 'HTTP/1.0 {status} X\r\n\r\n'"
                self.sh(f"({head}; {script}) >/root/answer", sandbox)

            sandbox.commands.run(IMPOSTOR, background=True, timeout=0)
            eventually(lambda: ":49999" in self.sh("netstat -ltn", sandbox))
            answer(200, "echo; echo")
            self.assertIn("no event", sandbox.run_code("1").error.value)
            answer(200, "head -c 9000000 /dev/zero")
            self.assertIn("an event of over", sandbox.run_code("1").error.value)
            self.assertRaisesRegex(SandboxException, "bytes of JSON", sandbox.list_code_contexts)
            answer(302, "true")
            self.assertRaisesRegex(SandboxException, "^424 .*302", sandbox.list_code_contexts)
