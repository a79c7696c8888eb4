"""Fills the templates. Every value is escaped, and whatever in it doesn't print is spelt out."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

import jinja2
from markupsafe import Markup

from firedamp.report import latency_words, words
from firedamp.spec.text import amount, plain, precise_s, seconds


def _as_text(value: object) -> object:
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style = files(__package__).joinpath("templates", "style.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; img-src data:; base-uri 'none'; form-action 'none'"
    environment.globals.update(style=Markup(style), policy=policy, words=words, latency_words=latency_words)
    environment.filters.update(seconds=seconds, precise=precise_s, amount=amount, n="{:,}".format)
    return environment


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)
