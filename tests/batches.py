"""Files for `baton batch`, and a proxy before a real ingress, in which a test can make faults."""

import contextlib
import http.server
import json
import threading

import httpx
from typer.testing import CliRunner

from batonserve.cluster.cli.main import app

CHAT = "/v1/chat/completions"
DATE = "2026-01-31"


def line(custom_id, url=CHAT, **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def chat(custom_id, text="Héllo", **body):
    return line(custom_id, **{"messages": [{"role": "user", "content": text}], "max_tokens": 4} | body)


def chats(count):
    return [chat(f"chat-{number}") for number in range(count)]


class Batch:
    """Its date is fixed, since a test may run over midnight."""

    def __init__(self, folder, *flags):
        self.source = folder / "in.jsonl"
        self.output = folder / "out.jsonl"
        self.flags = [*flags, "--date", DATE]

    def write(self, lines):
        encoded = (text if isinstance(text, bytes) else text.encode() for text in lines)
        self.source.write_bytes(b"".join(text + b"\n" for text in encoded))

    def words(self, *flags, model="m"):
        return list(map(str, ["batch", model, self.source, self.output, *self.flags, *flags]))

    def run(self, *flags, model="m"):
        """Gives what it has said."""
        result = CliRunner().invoke(app, self.words(*flags, model=model), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    def anew(self, *flags, model="m"):
        """The bytes of an unbroken run."""
        self.output.unlink(missing_ok=True)
        self.run(*flags, model=model)
        return self.output.read_bytes()

    def results(self):
        return [json.loads(text) for text in self.output.read_text().splitlines()]

    def bodies(self):
        return [result["response"]["body"] for result in self.results()]


class Proxy(http.server.ThreadingHTTPServer):
    request_queue_size = 256
    DROP = object()

    def __init__(self, client):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.client = client
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sent = []
        """The lines' bodies, in the order of their arrival."""
        self.fault = lambda body: None
        """May change a line's body, or give a status and a reply, or DROP."""

    def handle_error(self, *_):
        """A batch that stops leaves its connections."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self._forward(None)

    def do_POST(self):
        sent = self.rfile.read(int(self.headers["content-length"]))
        body = json.loads(sent)
        if "priority" not in body:
            return self._forward(sent)
        self.server.sent.append(dict(body))
        fault = self.server.fault(body)
        if not fault:
            self._forward(json.dumps(body))
        elif fault is not Proxy.DROP:
            self._reply(*fault)

    def _forward(self, body):
        headers = {"authorization": self.headers["authorization"] or ""}
        reply = self.server.client.request(self.command, self.path, content=body, headers=headers)
        self._reply(reply.status_code, reply.content)

    def _reply(self, status, content):
        self.send_response_only(status)
        self.send_header("content-length", len(content))
        self.end_headers()
        self.wfile.write(content)


@contextlib.contextmanager
def proxy_to(url, tls=None):
    with httpx.Client(base_url=url, trust_env=False, timeout=120, verify=False) as client, Proxy(client) as proxy:
        if tls:
            proxy.socket = tls.wrap_socket(proxy.socket, server_side=True)
        threading.Thread(target=proxy.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
