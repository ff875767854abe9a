"""The teacher of the world of sizes.py: a program behind a chat API on loopback."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from sizes import review


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        asked = re.fullmatch(r"Review (.+?) against (.*) Verdict", request["messages"][-1]["content"])
        text = review(answer=asked[2], target=asked[1]) if asked else "ready"  # A run first checks that it answers.
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def log_message(self, *_: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def teacher() -> Iterator[list[str]]:
    """Yields the settings that name it."""
    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield [f"teacher.url=http://127.0.0.1:{server.server_port}/v1", "teacher.model=program"]
        finally:
            server.shutdown()
