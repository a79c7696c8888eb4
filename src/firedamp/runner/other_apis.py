"""Finds out, with a few short requests, which APIs the target serves beside its own, and how each must be asked."""

import asyncio
import functools

from msgspec.structs import replace

from firedamp.record.manifest import Api, Manifest
from firedamp.record.rows import Record
from firedamp.runner import adaptation
from firedamp.spec.errors import InputError
from firedamp.spec.urls import route
from firedamp.traffic import costs
from firedamp.wire.dialect import DIALECTS

_COOLDOWN_TRIES = 20
_NOT_IMPLEMENTED = 501
_MOST_TEMPLATE_TOKENS = 64  # any more that an API leaves out of its count are of our own text


def other_apis(manifest: Manifest) -> list[str]:
    """Lists those that the scenario mixes in, or for `check` and episodes all that take a conversation."""
    wanted = manifest.scenario.needed_apis
    wanted += ["responses"] if "stored-responses" in manifest.scenario.experiments else []
    if manifest.tries_all_features:
        wanted += sorted(name for name, dialect in DIALECTS.items() if not dialect.continues_text)
    return [name for name in dict.fromkeys(wanted) if name != manifest.target.dialect]


def _what_it_met(record: Record) -> str:
    if record.status:
        return f"HTTP {record.status}" + (", with no answer" if record.status == 200 else "")
    return "silence" if record.ending == "deadline" else "no reply"


class ApiProber:
    def __init__(self, manifest: Manifest, ask: adaptation.Ask) -> None:
        self._manifest, self._ask = manifest, ask

    async def probe(self) -> dict[str, Api]:
        """Raises InputError if the target doesn't serve an API that the scenario needs."""
        found = {name: await self._probe(name) for name in other_apis(self._manifest)}
        if any(api and api.unserved for api in found.values()):
            await self._outwait_cooldown()
        return {name: api for name, api in found.items() if api}

    async def _outwait_cooldown(self) -> None:
        """LiteLLM takes a deployment out for some seconds after an error, on any API. That would be our doing."""
        for _ in range(_COOLDOWN_TRIES):
            if not ((record := await self._ask()) and record.refusal in ("server", "overload", "rate_limit")):
                return
            await asyncio.sleep(1)

    async def _probe(self, name: str) -> Api | None:
        """Returns nothing once the run is stopping."""
        manifest, is_needed = self._manifest, name in self._manifest.scenario.needed_apis
        # Unstreamed, since a gateway may count a stream's tokens itself.
        ask = functools.partial(self._ask, endpoint=name, omitted=[], stream=False)
        greeting, rejected = await ask(), []
        if greeting and adaptation.is_turned_down(greeting):
            rejected = await adaptation.find_rejected_fields(ask, greeting, name)
            ask = functools.partial(ask, omitted=rejected)
            greeting = await ask() if rejected else greeting
        if greeting is None or greeting.ending in ("cancelled", "unsent"):
            return None
        if greeting.refusal or not greeting.finish_reason:
            if is_needed and greeting.refusal not in ("request", "credentials") and greeting.status != _NOT_IMPLEMENTED:
                return Api()  # it is down or broken, which the run's verdict will say
            if is_needed:
                said = ": ".join(filter(None, (_what_it_met(greeting), " ".join((greeting.error or "").split())[:300])))
                url = route(manifest.target.shown_url, DIALECTS[name].path)
                key = "endpoints" if name in manifest.scenario.endpoints else "episode"
                raise InputError(f"the scenario's `{key}` has {name}, but {url} served no short request ({said})")
            return Api(unserved=_what_it_met(greeting))
        ask = functools.partial(ask, stream=True)
        streamed = await ask()
        if streamed and adaptation.is_turned_down(streamed):
            rejected = await adaptation.find_rejected_fields(ask, streamed, name) or rejected
            ask = functools.partial(ask, omitted=rejected)
        models = {record.server_model for record in (greeting, streamed) if record and record.server_model}
        api = Api(rejected_fields=rejected, served_models=sorted(models), extra_tokens=self._extra_tokens(greeting))
        if not (is_needed or manifest.plays_episodes):  # an audit's few probes are not worth the trials of padding
            return api
        padding = await adaptation.find_padding(ask, manifest.reasoning_allowance)
        rejected = rejected + padding.rejected
        return replace(api, rejected_fields=rejected, padding=padding.fields, padding_proven=padding.proven)

    def _extra_tokens(self, greeting: Record) -> int:
        if self._manifest.costs.estimated or not costs.has_credible_count(greeting):
            return 0
        return max(-_MOST_TEMPLATE_TOKENS, (greeting.server_prompt_tokens or 0) - greeting.prompt_tokens)
