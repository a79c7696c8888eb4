"""Run folders written out by hand, and their reports read back as other programs would read them."""

import xml.etree.ElementTree as ET
from datetime import timedelta
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
from markdown_it import MarkdownIt
from support import tiny

from firedamp.judge.outcomes import with_floor
from firedamp.record.folder import RunFolder
from firedamp.record.rows import Mark, to_table, with_columns

# Text that some reader would obey, and the same as it should be shown.
AWKWARD = (
    '</script></title></style><img id="planted" src="planted.png"><script>alert(1)</script> ]]> &lt; {{ 7*7 }} '
    "[bold red]rich[/nope] \x1b[2J\x1b]0;t\x07 \x00\x0b\ufffe\u202e `a` **b** [c](d) | @e\r# f"
)
SPELT = (
    '</script></title></style><img id="planted" src="planted.png"><script>alert(1)</script> ]]> &lt; {{ 7*7 }} '
    r"[bold red]rich[/nope] \x1b[2J\x1b]0;t\x07 \x00\x0b\ufffe\u202e `a` **b** [c](d) | @e\r# f"
)
_VOID = ("meta", "link", "br", "img")


def leaking(source="bob", **fields):
    marks = [Mark("1a2b3c4d5e6f7g8h", "code", source, "r999", False)]
    return tiny.record(**{"marks": marks, "own_code": False} | fields)


def stored(path, *parts, **fields):
    """A finished run of these parts, each a list of records or a table."""
    return stored_lazily(path, parts, **fields)


def stored_lazily(path, parts, **fields):
    folder, manifest = RunFolder(path), tiny.manifest(**{"ended_at": tiny.NOW + timedelta(seconds=60)} | fields)
    folder.create(manifest)
    for number, part in enumerate(parts):
        folder.write_part(number, with_floor(part if isinstance(part, pa.Table) else to_table(part), manifest))
    return path


def many(requests, leak_every, part_rows):
    """Parts of an hour's requests, with lengths and times that are widely spread."""
    kinds = to_table(
        [leaking(), *(tiny.record(tenant=tenant.name) for tenant in tiny.TENANTS), tiny.refused("overload")]
    )
    random = np.random.default_rng(1)
    for first in range(0, requests, part_rows):
        numbers = np.arange(first, first + part_rows)
        leaks = numbers % leak_every == 0
        tokens = np.exp(random.uniform(np.log(200), np.log(60_000), part_rows)).astype(int)
        first_token_s = (tokens / 10_000 + 0.01) * np.where(leaks, 0.1, 1) * (1 + random.lognormal(-1, 1, part_rows))
        yield with_columns(
            kinds.take(np.where(leaks, 0, random.choice([1, 2, 3, 4], part_rows, p=[0.4, 0.3, 0.28, 0.02]))),
            number=numbers,
            request_id=[f"r{number}" for number in numbers.tolist()],
            prompt_tokens=tokens,
            new_tokens=tokens,
            sent_s=numbers * 3600 / requests,
            late_s=random.exponential(0.002, part_rows),
            first_token_s=first_token_s,
            total_s=first_token_s + 1,
        )


class _Tree(HTMLParser):
    def __init__(self):
        super().__init__()
        self.builder = ET.TreeBuilder()

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, dict(attributes))
        if tag in _VOID:
            self.builder.end(tag)

    def handle_endtag(self, tag):
        if tag not in _VOID:
            self.builder.end(tag)

    def handle_data(self, data):
        self.builder.data(data)


def parsed(html):
    tree = _Tree()
    tree.feed(f"<root>{html}</root>")
    return tree.builder.close()


def text(element):
    return " ".join("".join(element.itertext()).split())


class Page:
    def __init__(self, path):
        self.source = (path / "report.html" if path.is_dir() else path).read_text()
        self.root = parsed(self.source)

    def part(self, name):
        return self.root.find(f".//*[@id='{name}']")

    def text(self, name=None):
        return text(self.part(name) if name else self.root.find(".//main"))

    def rows(self, name):
        return [[text(cell) for cell in row] for row in self.part(name).iter("tr")]

    def marks(self, chart, style, width="wide"):
        return self.part(chart).findall(f"div[@class='{width}']//g[@class='{style}']/*")


def junit(folder):
    return ET.parse(folder / "junit.xml").getroot()


def rendered(markdown):
    return parsed(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown))
