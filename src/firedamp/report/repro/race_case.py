"""The data that the script for an episode holds: its events, and each body with blanks for its codes and lines."""

import itertools
import json
import math
import re
from typing import Any

import msgspec

from firedamp.drive.bodies import Bodies
from firedamp.record.hunt import HuntFinding
from firedamp.record.manifest import CALLS, Manifest
from firedamp.record.rows import Recipe
from firedamp.report.repro.case import body_of, target_of, with_stand_in_salts
from firedamp.report.repro.corruption_case import LINES, block_of
from firedamp.spec.episode import Episode, Event
from firedamp.traffic.episodes import EpisodeRecipes, filling
from firedamp.traffic.lines import line_of, source_of
from firedamp.traffic.recipes import Recipes
from firedamp.traffic.tasks import asked_lines


def race_case(found: HuntFinding, manifest: Manifest, patience_s: float) -> dict[str, Any]:
    manifest, episode = with_stand_in_salts(manifest), found.episode
    templates = _Templates(manifest)
    requests, fill = templates.requests(episode), filling(manifest, episode.fill_tokens or 1)
    first = next(iter(templates.recipes(episode).values()))
    tenants = {each["tenant"] for each in requests.values()} | {manifest.lasting_tenants[0]}
    case = target_of(manifest, tenants, msgspec.structs.replace(first, session=None), found.symptom)
    for name, tenant in case["tenants"].items():
        tenant["block"] = block_of(templates.bodies.canaries.dye[name])
    return case | {
        "symptom": found.symptom,
        "watched": found.watched,
        "plays": episode.plays,
        "patience_s": round(patience_s),
        "session_header": manifest.target.session_header if episode.one_replica else None,
        "events": [_event(event) for event in msgspec.to_builtins(episode.events)],
        "requests": requests,
        "plain": templates.requests(Episode(events=[Event(send="plain")]))["plain"],
        "fill": {"count": len(fill.events), "request": next(iter(templates.requests(fill, 1).values()))},
    }


def _event(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value and name not in ("request", "bystander")}


class _Templates:
    def __init__(self, manifest: Manifest) -> None:
        assert manifest.hunt and manifest.hunt.geometry
        self._manifest, self._geometry, self.bodies = manifest, manifest.hunt.geometry, Bodies(manifest)

    def recipes(self, episode: Episode) -> dict[str, Recipe]:
        return EpisodeRecipes(Recipes(self._manifest), self._geometry, itertools.count().__next__).of(episode)

    def requests(self, episode: Episode, most: int | None = None) -> dict[str, dict[str, Any]]:
        """Leaves out retries, which the script sends with the bytes of the requests that they repeat."""
        recipes, sends = self.recipes(episode), itertools.islice(episode.sends.items(), most)
        return {name: self._request(name, e.request.prefix, recipes[name]) for name, e in sends if not e.retry_of}

    def _request(self, name: str, prefix: str | None, recipe: Recipe) -> dict[str, Any]:
        """A document is called `prefix NAME` or `own`, and its lines count from its own first."""
        planted = self.bodies.canaries.planted(recipe)
        documents = self.bodies.prompts.documents(recipe, planted["code"])
        titles = [*(f"prefix {prefix}" for _ in recipe.parts), "own"]

        def place(address: str) -> tuple[str, int]:
            source = source_of(address, documents)
            assert source
            return titles[documents.index(source[0])], source[1]

        def blank(lines: re.Match[str]) -> str:
            (title, last), count = place(lines[1]), lines[0].count("\\n")
            return f"<lines {last + 1 - count} to {last} of {title}>"

        text = LINES.sub(blank, json.dumps(body_of(self.bodies, recipe)))
        asked = [line_of(documents, at).address for at in asked_lines(recipe)] if recipe.lines else []
        for address in asked:
            text = text.replace(address, "<address {1} of {0}>".format(*place(address)))
        for title, document in zip(titles, documents, strict=True):
            text = text.replace(document.name, f"<code of {title}>")
        for kind in planted.keys() - {"code"}:
            text = text.replace(planted[kind], f"<{kind}>")
        seen = self._manifest.of_model(recipe.model)
        api, limit = seen.api(recipe.endpoint), seen.target.limits.tokens or math.inf
        return {
            "tenant": recipe.tenant,
            "tokens": recipe.prompt_tokens,
            "path": self.bodies.dialect(recipe).path,
            "body": json.loads(text),
            "owners": dict(zip(titles, [*(part.owner for part in recipe.parts), recipe.tenant], strict=True)),
            "asked": [list(place(address)) for address in asked],
            "at_the_limit": recipe.prompt_tokens + recipe.output_tokens >= limit,
            "calls": recipe.ask in CALLS,
            "may_stop_anywhere": bool(recipe.stop or recipe.choices),
            "least_tokens": recipe.output_tokens if recipe.padding and api.padding_proven else 0,
            "slow_reader": recipe.manner == "slow_reader",
        }
