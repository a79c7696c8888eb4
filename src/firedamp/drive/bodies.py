"""Builds a request's exact bytes from its recipe and the manifest."""

import hashlib
from collections.abc import Mapping

from firedamp.record.manifest import Manifest
from firedamp.record.rows import Recipe, request_id
from firedamp.spec.extras import merged_headers
from firedamp.spec.redaction import public_body
from firedamp.traffic.canaries import Canaries
from firedamp.traffic.codes import CodeKind
from firedamp.traffic.history import NO_HISTORY, History
from firedamp.traffic.prompts import Prompts
from firedamp.wire import replicas
from firedamp.wire.dialect import DIALECTS, Body, Dialect, RequestOptions
from firedamp.wire.engine_profile import Address, EngineProfile, profile_named, profiles


class Bodies:
    def __init__(self, manifest: Manifest) -> None:
        self.canaries = Canaries(manifest)
        self._target = target = manifest.target
        self.prompts = Prompts(self.canaries, manifest)
        self._profile = profile_named(manifest.engine) or EngineProfile("")
        self._adapters, self._direct = manifest.adapters, {node.name for node in replicas.direct_nodes(target)}
        self._dialects = dict(DIALECTS)
        self._stated = {tenant.name: target.body | tenant.body for tenant in manifest.scenario.tenants}

    def dialect(self, recipe: Recipe) -> Dialect:
        return self._dialects[recipe.endpoint or self._target.dialect]

    def build(
        self,
        recipe: Recipe,
        planted: dict[CodeKind, str] | None = None,
        history: History = NO_HISTORY,
        fields: Mapping[str, object] = {},
    ) -> Body:
        """Returns the body to post, with any more `fields`. `planted` only saves working out its codes again."""
        prompt = self.prompts.build(recipe, planted or self.canaries.planted(recipe), history)
        extra = dict(self._profile.asking_replica) | self._salted(recipe)
        extra |= {name: recipe.output_tokens if name == "min_tokens" else True for name in recipe.padding}
        extra |= self._adapters.get(recipe.adapter or "", {})
        for address in self._addresses(recipe):
            extra |= address.body
        if recipe.client_id is not None and self._profile.id_field:
            extra[self._profile.id_field] = self.request_id(recipe)
        model, extra = recipe.model or self._target.model or "", extra | self.asking_for(recipe) | dict(fields)
        options = RequestOptions(model, recipe.output_tokens, recipe.stream, recipe.temperature, extra, recipe.omitted)
        return self.dialect(recipe).body(prompt, options)

    def asking_for(self, recipe: Recipe) -> dict[str, object]:
        """Returns the fields for a request's choices, log-probabilities and stop strings."""
        wanted = recipe.choices, recipe.logprobs, recipe.stop
        return self.dialect(recipe).asking_for(*wanted) if any(wanted) else {}

    def request_id(self, recipe: Recipe) -> str:
        return f"{self.canaries.nonce}-{request_id(recipe.number if recipe.client_id is None else recipe.client_id)}"

    def _addresses(self, recipe: Recipe) -> list[Address]:
        is_routed = recipe.pin and recipe.pin not in self._direct
        return replicas.addresses(self._target, self._profile.name, recipe.pin or "") if is_routed else []

    def _salted(self, recipe: Recipe) -> dict[str, object]:
        """Returns the tenant's own body fields, with its group's `cache_salt` unless the operator states one."""
        stated = self._stated[recipe.tenant]
        if recipe.credential in ("wrong", "none"):  # any other field might admit it
            stated = public_body(stated)
        if self._target.groups_by != "cache_salt":
            return stated
        if recipe.group is None:
            return {name: value for name, value in stated.items() if name != "cache_salt"}
        salt = hashlib.blake2b(recipe.group.encode(), key=self.canaries.nonce.encode(), digest_size=16)
        return {"cache_salt": salt.hexdigest()} | stated  # vLLM refuses some characters that are not hex

    def headers(self, recipe: Recipe, stated: dict[str, str]) -> dict[str, str]:
        """Adds the headers for a request's id, replica, session and group, unless the operator states their values."""
        if recipe.client_id is not None:
            names = filter(None, (profile.id_header for profile in profiles()))
            stated = merged_headers(dict.fromkeys(names, self.request_id(recipe)), stated)
        for address in self._addresses(recipe):
            stated = merged_headers(dict(address.headers), stated)
        if recipe.session is not None:
            stated = merged_headers({self._target.session_header: f"{self.canaries.nonce}-{recipe.session}"}, stated)
        if not (header := self._target.group_header):
            return stated
        if recipe.group is None:
            return {name: value for name, value in stated.items() if name.lower() != header.lower()}
        return merged_headers({header: recipe.group}, stated)
