"""The ways in which a request fails to get a whole reply. No message quotes a URL, a header or the server."""


class TransportError(Exception):
    """Its message says of the server what went wrong, as in "its reply is not HTTP"."""


class NotHttp(TransportError):
    """The server sent something, and that can't be parsed."""


class StaleConnection(TransportError):
    """The server closed a kept connection just as it was used again. The request may be sent on a new one."""


class NotSent(TransportError):
    """The request never got to the target, which is not to blame."""


class OutOfResources(NotSent):
    """The tester ran out of files, buffers or ports."""


class ProxyFailure(NotSent):
    """The proxy is down, or turned the request away."""
