"""The SDK with neither of its URL variables, as its next major version will be."""

import contextlib
import os
import socket
import socketserver
import threading
import unittest
import urllib.error
import urllib.request

from e2b import Sandbox

NAME, PORT = os.environ["E2B_DOMAIN"].split(":")
assert NAME == "localhost"


def pipe(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


class Tunnel(socketserver.StreamRequestHandler):
    """Stands in for wildcard DNS: a proxy that leads every name to the daemon."""

    def handle(self):
        while self.rfile.readline().strip():
            pass
        with socket.create_connection(("127.0.0.1", int(PORT))) as daemon:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=pipe, args=(self.request, daemon), daemon=True).start()
            pipe(daemon, self.request)


class ByDomain(unittest.TestCase):
    def setUp(self):
        server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel)
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.proxy = f"http://127.0.0.1:{server.server_address[1]}"

    def get(self, url, headers):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({"https": self.proxy}))
        with opener.open(urllib.request.Request(url, headers=headers)) as answer:
            return answer.read()

    def test_commands_files_signed_urls_and_ports(self):
        private = {"allow_public_traffic": False}
        with Sandbox.create("minimal", proxy=self.proxy, network=private) as sandbox:
            sandbox.files.write("/www/index.html", "page")
            script = "httpd -p 3000 -h /www && cat /www/index.html"
            self.assertEqual(sandbox.commands.run(script).stdout, "page")
            self.assertEqual(self.get(sandbox.download_url("/www/index.html"), {}), b"page")

            url = f"https://{sandbox.get_host(3000)}/"
            token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
            self.assertEqual(self.get(url, token), b"page")
            self.assertRaisesRegex(urllib.error.HTTPError, "401", self.get, url, {})
