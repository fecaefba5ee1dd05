"""The routes. Only the daemon's relay is meant to call them, and it has checked each body."""

import json
import socket
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from .cell import Cell, Client, Died
from .contexts import Contexts, Refusal


class Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, port: int, contexts: Contexts) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.contexts = contexts


class Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            self._route(json.loads(body or "{}"))
        except Refusal as refusal:
            self._reply({"message": str(refusal)}, refusal.status)
        except (Died, OSError) as error:
            message = f"the context did not start: {str(error) or 'its process ended'}"
            self._reply({"message": message}, HTTPStatus.CONFLICT)

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, format: str, *arguments: Any) -> None:
        """The audit log has every cell."""

    def _route(self, body: dict[str, Any]) -> None:
        contexts, language = self.server.contexts, body.get("language") or "python"
        match self.command, self.path.split("/")[1:]:
            case "POST", ["execute"]:
                name = body.get("context_id")
                context = contexts.find(name) if name else contexts.default(language)
                cell = Cell(body["code"], body.get("lasting") or {}, body.get("env_vars") or {})
                self._begin(HTTPStatus.OK, "Transfer-Encoding", "chunked")
                client = Client(self.connection)
                context.run(cell, client)
                client.finish()
            case "GET", ["contexts"]:
                self._reply(contexts.describe())
            case "POST", ["contexts"]:
                self._reply(contexts.create(language, body.get("cwd") or "").description)
            case "POST", ["contexts", name, "restart"]:
                contexts.find(name).restart()
                self._reply({})
            case "DELETE", ["contexts", name]:
                contexts.remove(name)
                self._reply({})
            case _:
                raise Refusal(HTTPStatus.NOT_FOUND, "there is no such route")

    def _reply(self, value: object, status: HTTPStatus = HTTPStatus.OK) -> None:
        body = json.dumps(value).encode()
        self._begin(status, "Content-Length", str(len(body)))
        self.wfile.write(body)

    def _begin(self, status: HTTPStatus, *framing: str) -> None:
        self.send_response_only(status)
        self.send_header("Connection", "close")
        self.send_header(*framing)
        self.end_headers()
