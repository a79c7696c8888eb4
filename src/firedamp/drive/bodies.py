"""A request's exact bytes, from its recipe and `run.json`."""

from firedamp.record.manifest import Manifest
from firedamp.record.rows import Recipe
from firedamp.traffic.canaries import Canaries
from firedamp.traffic.codes import CodeKind
from firedamp.traffic.prompts import Prompts
from firedamp.wire.chat import Body, chat_body


class Bodies:
    def __init__(self, manifest: Manifest) -> None:
        self.canaries = Canaries(manifest)
        self._target = target = manifest.target
        self._prompts = Prompts(self.canaries, continued=target.endpoint == "completions")
        self._stated = {tenant.name: target.body | tenant.body for tenant in manifest.scenario.tenants}

    def build(self, recipe: Recipe, planted: dict[CodeKind, str] | None = None) -> Body:
        """What is posted to the target's `path`. `planted` only saves working out the recipe's codes again."""
        chunks = self._prompts.chunks(recipe, planted or self.canaries.planted(recipe))
        padding = {name: recipe.output_tokens if name == "min_tokens" else True for name in recipe.padding}
        return chat_body(
            sum(map(len, chunks)),
            chunks,
            model=self._target.model or "",
            max_tokens=recipe.output_tokens,
            stream=recipe.stream,
            temperature=recipe.temperature,
            extra=self._stated[recipe.tenant] | padding,
            omitted=recipe.omitted,
            as_prompt=self._target.endpoint == "completions",
        )
