"""A stand-in for a chat API, on loopback, that fails on demand."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def completion(text, finish="stop"):
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": text}}
    return 200, {}, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}}


@contextmanager
def chat_api(answer):
    """`answer` takes a message, and gives a status, headers and body. It can be replaced meanwhile."""
    api, lock = SimpleNamespace(answer=answer, requests=[], busy=0, busiest=0), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                key, sent = self.headers["Authorization"], str(self.headers)
                api.requests.append(SimpleNamespace(at=time.monotonic(), key=key, headers=sent, body=body))
                api.busy += 1
                api.busiest = max(api.busiest, api.busy)
            status, headers, content = api.answer(body["messages"][0]["content"])
            with lock:
                api.busy -= 1
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in {"Content-Type": "application/json", **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        api.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield api
        finally:
            server.shutdown()
