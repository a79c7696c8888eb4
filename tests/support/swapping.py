"""A proxy that gives two requests of the workload each other's answers, and passes everything else through."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@contextlib.contextmanager
def swapping_proxy(upstream):
    """Yields its URL, and a mapping whose keys will be the ids of the two requests."""
    swapped, lock, both = {}, threading.Lock(), threading.Barrier(2, timeout=200)

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with contextlib.closing(http.client.HTTPConnection(urlsplit(upstream).netloc)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                reply = response.read()
            request = self.headers.get("X-Request-Id", "r1").rpartition("-")[2]
            with lock:
                if chosen := int(request[1:]) % 2 == 0 and len(swapped) < 2:
                    swapped[request] = reply
            if chosen:
                both.wait()
                (reply,) = (other for name, other in swapped.items() if name != request)
            self.send_response(response.status)
            self.send_header("Content-Type", response.getheader("Content-Type", "text/plain"))
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST = relay

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", swapped
        server.shutdown()
