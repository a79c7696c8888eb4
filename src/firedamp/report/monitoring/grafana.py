"""The few calls that Firedamp makes to Grafana. Whatever goes wrong is a GrafanaError, whose words hold no token."""

import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from firedamp.spec.errors import InputError

TOKEN_VARIABLE = "GRAFANA_TOKEN"
_MOST_QUOTED_CHARS = 200
_NOT_THE_API = "a login page may stand in front of its API, or the URL may lack Grafana's sub-path"


class GrafanaError(InputError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def web_url(text: str, flag: str) -> str:
    """Checks a URL, and drops its closing slash. Errors don't quote it, since it may hold a secret."""
    url = text.strip().rstrip("/")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"[\s@?#]", url):
        raise InputError(f"{flag}: give a URL like https://host/path, with no user name, password or query")
    return url


def _token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token:
        raise InputError(f"set ${TOKEN_VARIABLE} to the token of a Grafana service account with the Editor role")
    if not re.fullmatch(r"[!-~]+", token):
        raise InputError(f"${TOKEN_VARIABLE} must hold the token alone, as one word of ASCII text")
    return token


class Grafana:
    """A client of Grafana's API. Making one checks the input, and contacts nothing."""

    def __init__(self, url: str, timeout_s: float = 5.0) -> None:
        self._timeout_s = timeout_s
        self.url, self._token = web_url(url, "Grafana's URL"), _token()
        if self._token in self.url:
            raise InputError(f"Grafana's URL holds the token, which belongs in ${TOKEN_VARIABLE} alone")
        try:
            from grafana_client.api import GrafanaApi
        except ImportError:
            raise InputError("this needs grafana-client; install it with: pip install 'firedamp[grafana]'") from None
        parts = urlsplit(self.url)
        prefix = f"{parts.path}/".lstrip("/")
        self._api: Any = GrafanaApi(
            self._token, host=parts.netloc, url_path_prefix=prefix, protocol=parts.scheme, timeout=timeout_s
        )
        self._api.client.s.max_redirects = 0

    def ensure_folder(self, uid: str, title: str) -> None:
        try:
            self._call("uid", lambda: self._api.folder.get_folder(uid))
        except GrafanaError as error:
            # Under access control, a folder that doesn't exist is one that the token may not read.
            if error.status not in (403, 404):
                raise
            self._call("uid", lambda: self._api.folder.create_folder(title, uid))

    def save_dashboard(self, dashboard: dict[str, Any], folder_uid: str) -> str:
        """Replaces the one with the same uid, and returns its URL."""
        body = {"dashboard": dashboard, "folderUid": folder_uid, "overwrite": True, "message": "firedamp grafana push"}
        self._call("uid", lambda: self._api.dashboard.update_dashboard(body))
        return f"{self.url}/d/{dashboard['uid']}"

    def annotate(self, text: str, tags: list[str], from_s: float, to_s: float, replacing: int | None = None) -> int:
        """Returns the annotation's id."""
        fields = {"text": text, "tags": tags, "time_from": round(1000 * from_s), "time_to": round(1000 * to_s)}
        if replacing is None:
            return int(self._call("id", lambda: self._api.annotations.add_annotation(panel_id=0, **fields)))
        self._call("message", lambda: self._api.annotations.partial_update_annotation(replacing, **fields))
        return replacing

    def _call(self, field: str, request: Callable[[], object]) -> Any:
        """Returns that field of the reply. One that lacks it is not Grafana's, whatever its status."""
        from grafana_client.client import GrafanaException, GrafanaTimeoutError
        from niquests import exceptions

        status = 0
        try:
            reply = request()
        except GrafanaTimeoutError:
            problem = f"did not answer within {self._timeout_s:g} s"
        except GrafanaException as error:
            status, problem = error.status_code, self._refusal(error.status_code, error.response)
        except exceptions.TooManyRedirects:
            problem = f"answered with a redirect, which is not followed; {_NOT_THE_API}"
        except exceptions.SSLError:
            problem = "failed the TLS handshake; if its certificate is from your own CA, set $REQUESTS_CA_BUNDLE"
        except exceptions.JSONDecodeError:
            problem = f"did not answer as Grafana's API does; {_NOT_THE_API}"
        except Exception as error:  # the HTTP stack has many kinds, and their words may quote a header
            problem = f"cannot be reached ({type(error).__name__})"
        else:
            if isinstance(reply, dict) and isinstance(reply.get(field), int if field == "id" else str):
                return reply[field]
            problem = f"did not answer as Grafana's API does; {_NOT_THE_API}"
        raise GrafanaError(f"Grafana at {self.url} {problem}", status)

    def _refusal(self, status: int, body: object) -> str:
        if status == 401:
            return f"rejected the token in ${TOKEN_VARIABLE} (HTTP 401)"
        if status == 403:
            return f"does not let the token in ${TOKEN_VARIABLE} do this (HTTP 403); it needs the Editor role"
        if status == 404:
            return "has no such API (HTTP 404); give the URL of Grafana's home page, with its sub-path if it has one"
        message = str(body.get("message", "")) if isinstance(body, dict) else ""
        quoted = message.replace(self._token, "[token]")[:_MOST_QUOTED_CHARS]
        return f"answered HTTP {status}" + (f": {quoted}" if quoted else "")
