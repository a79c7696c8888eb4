"""The part of Grafana's HTTP API that Firedamp uses, after public/openapi3.json and the routes' swagger comments."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "glsa_Xq7Lm2Vb9Tz4Hk8Rw3Np6Yd1_5f0c2a9e"

_ANNOTATION = {"text": str, "tags": list, "time": int, "timeEnd": int, "data": dict}
# Each body's fields, and those that are required.
_POST_ANNOTATION = _ANNOTATION | {"dashboardId": int, "dashboardUID": str, "panelId": int}, {"text"}
_PATCH_ANNOTATION = _ANNOTATION | {"id": int}, set()
_CREATE_FOLDER = {"title": str, "uid": str, "parentUid": str, "description": str}, {"title"}
_SAVE_DASHBOARD = {"dashboard": dict, "folderUid": str, "message": str, "overwrite": bool}, {"dashboard"}


def _fits(body, command):
    """Checks a body's fields, more strictly than Grafana, which ignores one that is misspelt."""
    fields, required = command
    return all(type(value) is fields.get(name) for name, value in body.items()) and all(map(body.get, required))


class Grafana:
    """A fake Grafana server. `instead` may return a status, a body and headers, in place of the API's answer."""

    def __init__(self, sub_path="", *, editor=True, hides_missing=False, instead=lambda path: None):
        self.folders, self.dashboards, self.annotations, self.calls = {}, {}, [], []
        self._sub_path, self._editor, self._hides_missing, self._instead = sub_path, editor, hides_missing, instead
        grafana = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
                status, reply, *headers = grafana._answer(self.command, self.path, self.headers, body)
                data = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
                kind = "text/html; charset=UTF-8" if isinstance(reply, str) else "application/json"
                self.send_response(status)
                for name, value in {"Content-Type": kind, "Content-Length": len(data), **dict(*headers)}.items():
                    self.send_header(name, value)
                with contextlib.suppress(ConnectionError):  # the caller may have given up
                    self.end_headers()
                    self.wfile.write(data)

            do_GET = do_POST = do_PATCH = answer

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}{sub_path}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def tagged(self, tag):
        return [annotation for annotation in self.annotations if tag in annotation["tags"]]

    def _answer(self, method, path, headers, body):
        self.calls.append((method, path))
        if answer := self._instead(path):
            return answer
        if not path.startswith(f"{self._sub_path}/api/"):
            return 404, "<html>404 Not Found</html>"
        if headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"message": "Invalid API key"}
        if method != "GET" and not self._editor:
            return 403, {"message": "You'll need additional permissions to perform this action."}
        for route, command, handle in (
            (r"GET /folders/([\w-]+)", ({}, ()), self._get_folder),
            (r"POST /folders", _CREATE_FOLDER, self._create_folder),
            (r"POST /dashboards/db", _SAVE_DASHBOARD, self._save_dashboard),
            (r"POST /annotations", _POST_ANNOTATION, self._post_annotation),
            (r"PATCH /annotations/(\d+)", _PATCH_ANNOTATION, self._patch_annotation),
        ):
            if found := re.fullmatch(route, f"{method} {path.removeprefix(f'{self._sub_path}/api')}"):
                return handle(body, *found.groups()) if _fits(body, command) else (400, {"message": "bad request data"})
        return 404, {"message": "Not found"}

    def _get_folder(self, _, uid):
        if uid in self.folders:
            return 200, self.folders[uid]
        return (403, {"message": "Access denied"}) if self._hides_missing else (404, {"message": "folder not found"})

    def _create_folder(self, body):
        if body["uid"] in self.folders:
            return 409, {"message": "a folder with the same uid already exists"}
        self.folders[body["uid"]] = body | {"id": len(self.folders) + 1}
        return 200, self.folders[body["uid"]]

    def _save_dashboard(self, body):
        uid = body["dashboard"].get("uid") or f"generated-{len(self.dashboards)}"
        if body.get("folderUid") not in (None, *self.folders):
            return 400, {"message": "folder not found"}
        if body["dashboard"].get("id"):
            return 404, {"message": "Dashboard not found", "status": "not-found"}
        if uid in self.dashboards and not body.get("overwrite"):
            return 412, {"message": "The dashboard has been changed by someone else", "status": "version-mismatch"}
        self.dashboards[uid] = body
        return 200, {"id": list(self.dashboards).index(uid) + 1, "uid": uid, "status": "success", "version": 1}

    def _post_annotation(self, body):
        self.annotations.append(body)
        return 200, {"id": len(self.annotations), "message": "Annotation added"}

    def _patch_annotation(self, body, number):
        self.annotations[int(number) - 1] |= body  # so an empty list of tags erases them
        return 200, {"message": "Annotation patched"}
