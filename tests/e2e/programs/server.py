"""A threaded HTTP server that doubles numbers. It prints its port, and ends with its stdin."""

import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Doubler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = str(2 * int(self.path[1:])).encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        sys.stdout.write(f"served {self.path}\n")


server = ThreadingHTTPServer(("127.0.0.1", 0), Doubler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(f"ready {server.server_port}")
sys.stdin.read()
