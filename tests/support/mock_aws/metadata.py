"""EC2's metadata service, on loopback. Each instance asks under a path that names it."""

import json
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "a-session-token"


class Metadata(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pages, self.asked = {}, set()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def interrupt(self, instance, deadline):
        when = f"{datetime.fromtimestamp(deadline, UTC):%Y-%m-%dT%H:%M:%SZ}"
        self.pages[instance, "spot/instance-action"] = {"action": "terminate", "time": when}

    def recommend_rebalance(self, instance):
        page = {"noticeTime": "2030-01-02T03:04:05Z"}
        self.pages[instance, "events/recommendations/rebalance"] = page


class _Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        whole = "X-aws-ec2-metadata-token-ttl-seconds" in self.headers
        self._answer(200 if whole and self.path.endswith("/latest/api/token") else 400, TOKEN)

    def do_GET(self):
        instance, _, name = self.path[1:].partition("/latest/meta-data/")
        self.server.asked.add(instance)
        if self.headers["X-aws-ec2-metadata-token"] != TOKEN:
            self._answer(401, "")
        else:
            page = self.server.pages.get((instance, name))
            self._answer(200 if page else 404, json.dumps(page))

    def _answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
