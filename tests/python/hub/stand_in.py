"""An HTTP server on loopback, with routes, paging and faults on demand."""

import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Response:
    status: int = 200
    # Bytes, or anything to be sent as JSON.
    body: object = b""
    headers: dict = field(default_factory=dict)
    # Called after half of the body. If it returns True, the rest is never sent.
    midway: object = None


def route(methods, pattern):
    def mark(function):
        function.route = methods.split(), re.compile(pattern)
        return function

    return mark


class StandIn:
    page_size = 4

    def __init__(self):
        self.requests = []
        self._faults = []
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.answer = self._answer
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def fail(self, method, pattern, response, times=1):
        """`response` may be a function that alters the real one."""
        self._faults += [(method, pattern, response)] * times

    def sent(self, method, pattern=""):
        return [request for request in self.requests if request.method == method and re.search(pattern, request.path)]

    def page(self, request, items, wrap=lambda items: items):
        number = int(request.query.get("page", 1))
        link = f'<{self.url}{request.path}?{urlencode(request.query | {"page": number + 1})}>; rel="next"'
        headers = {"Link": link} if number * self.page_size < len(items) else {}
        return Response(200, wrap(items[(number - 1) * self.page_size : number * self.page_size]), headers)

    def _answer(self, request):
        with self._lock:
            self.requests.append(request)
            for fault in self._faults:
                method, pattern, response = fault
                if method == request.method and re.search(pattern, request.path):
                    self._faults.remove(fault)
                    return response(self._route(request)) if callable(response) else response
            return self._route(request)

    def _route(self, request):
        for function in vars(type(self)).values():
            methods, pattern = getattr(function, "route", ((), None))
            if request.method in methods and (match := pattern.fullmatch(request.path)):
                return function(self, request, *[part and unquote(part) for part in match.groups()])
        return Response(404, {"message": "Not Found"})


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        response = self.server.answer(Request(self.command, url.path, dict(parse_qsl(url.query)), self.headers, body))
        content = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
        self.send_response(response.status)
        for name, value in ({"Content-Length": len(content)} | response.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2])
            self.close_connection = bool(response.midway and response.midway())
            self.wfile.write(b"" if self.close_connection else content[len(content) // 2 :])

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = _serve

    def log_message(self, *_):
        pass
