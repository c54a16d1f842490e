"""A scriptable HTTP proxy in front of a test server. Both listen on loopback."""

import http.client
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from tests.servers import HOST, run_http_server

RESET = "reset"


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes
    upstream: str

    def send(self):
        """Return the server's status, headers and body. It may be called at any time, and again."""
        connection = http.client.HTTPConnection(HOST, urlsplit(self.upstream).port, timeout=60)
        try:
            connection.request(self.method, self.path, self.body, self.headers)
            response = connection.getresponse()
            return response.status, dict(response.getheaders()), response.read()
        finally:
            connection.close()


def make_s3_error(status, code, message="", **headers):
    body = f"<Error><Code>{code}</Code><Message>{message or code}</Message></Error>"
    return status, headers, body.encode()


class Proxy:
    """`answer(request)` returns RESET, or a status, headers and a body as bytes or chunks."""

    def __init__(self):
        self.url = ""
        self.answer = Request.send
        self.requests = []


@contextmanager
def run_proxy(upstream):
    proxy = Proxy()
    connections = set()
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True  # else each body waits 40 ms for the ACK of its headers

        def respond(self):
            with lock:
                connections.add(self.connection)
            size = int(self.headers["Content-Length"] or 0)
            body = self.rfile.read(size)
            if len(body) < size:
                return
            headers = {
                name: value for name, value in self.headers.items() if name.lower() != "expect"
            }
            request = Request(self.command, self.path, headers, body, upstream)
            proxy.requests.append(request)
            response = proxy.answer(request)
            if response == RESET:
                self.reset()
                return
            status, headers, body = response
            self.send_response_only(status)
            headers = {name.lower(): value for name, value in headers.items()}
            if isinstance(body, bytes) and not (self.command == "HEAD" and status < 300):
                headers["content-length"] = len(body)
            for name in headers.keys() - {"transfer-encoding", "connection"}:
                self.send_header(name, headers[name])
            self.end_headers()
            if self.command == "HEAD":
                return
            chunks = [body] if isinstance(body, bytes) else body
            for chunk in chunks:
                if chunk == RESET:
                    self.reset()
                    return
                self.wfile.write(chunk)

        def reset(self):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

    with run_http_server(Handler) as proxy.url:
        try:
            yield proxy
        finally:
            with lock:
                for connection in connections:
                    with suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)


def with_proxy_endpoint(options, proxy):
    """Return an object store's options, with the proxy as its endpoint."""
    endpoint = get_endpoint(options)
    return {name: value.replace(endpoint, proxy.url) for name, value in options.items()}


def get_endpoint(options):
    text = options.get("endpoint_url") or options["connection_string"]
    return "http://" + text.partition("http://")[2].partition("/")[0]
