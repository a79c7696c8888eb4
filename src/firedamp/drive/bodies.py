"""A request's exact bytes, from its recipe and the manifest."""

import hashlib

from firedamp.record.manifest import Manifest
from firedamp.record.rows import Recipe
from firedamp.spec.extras import merged_headers
from firedamp.spec.harmless import public_body
from firedamp.traffic.canaries import Canaries
from firedamp.traffic.codes import CodeKind
from firedamp.traffic.prompts import Prompts
from firedamp.traffic.tools import TOOLS
from firedamp.wire.dialects.chat import Body, chat_body, joined


class Bodies:
    def __init__(self, manifest: Manifest) -> None:
        self.canaries = Canaries(manifest)
        self._target = target = manifest.target
        self._prompts = Prompts(self.canaries)
        self._stated = {tenant.name: target.body | tenant.body for tenant in manifest.scenario.tenants}

    def build(self, recipe: Recipe, planted: dict[CodeKind, str] | None = None) -> Body:
        """What is posted. `planted` only saves working out the recipe's codes again."""
        as_prompt = (recipe.endpoint or self._target.endpoint) == "completions"
        turns = self._prompts.turns(recipe, planted or self.canaries.planted(recipe), continued=as_prompt)
        chunks = joined(turns, as_prompt=as_prompt)
        padding = {name: recipe.output_tokens if name == "min_tokens" else True for name in recipe.padding}
        return chat_body(
            sum(map(len, chunks)),
            chunks,
            model=self._target.model or "",
            max_tokens=recipe.output_tokens,
            stream=recipe.stream,
            temperature=recipe.temperature,
            extra=self._salted(recipe) | padding | ({"tools": TOOLS} if recipe.tools else {}),
            omitted=recipe.omitted,
            as_prompt=as_prompt,
        )

    def _salted(self, recipe: Recipe) -> dict[str, object]:
        """A salt that the operator states stands. Ours is hex, since vLLM refuses some other characters."""
        stated = self._stated[recipe.tenant]
        if recipe.credential in ("wrong", "none"):  # any other field might admit it
            stated = public_body(stated)
        if self._target.groups_by != "cache_salt":
            return stated
        if recipe.group is None:
            return {name: value for name, value in stated.items() if name != "cache_salt"}
        salt = hashlib.blake2b(recipe.group.encode(), key=self.canaries.nonce.encode(), digest_size=16)
        return {"cache_salt": salt.hexdigest()} | stated

    def headers(self, recipe: Recipe, stated: dict[str, str]) -> dict[str, str]:
        """With the group's, where that is how the target is told. Here too the operator's value stands."""
        if not (header := self._target.group_header):
            return stated
        if recipe.group is None:
            return {name: value for name, value in stated.items() if name.lower() != header.lower()}
        return merged_headers({header: recipe.group}, stated)
