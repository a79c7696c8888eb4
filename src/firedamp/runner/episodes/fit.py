"""Refuses, before anything is sent, a scenario's episode that would not be played as it is written."""

from firedamp.record.manifest import Manifest
from firedamp.spec.errors import InputError
from firedamp.wire.dialect import DIALECTS, options_of


def check_episode(manifest: Manifest) -> None:
    if not (episode := manifest.scenario.episode):
        return
    if manifest.command != "run":
        raise InputError(f"{manifest.scenario.name} has an episode, which only `firedamp run` plays")
    for name, request in episode.requests.items():
        api = manifest.api_name(request.api)
        asked = {"choices": request.choices > 1, "logprobs": request.logprobs, "stop": request.stop}
        if request.model not in (None, manifest.target.model, *manifest.models):
            raise InputError(f"{name} is sent to the model {request.model!r}; list that under the scenario's `models`")
        if request.adapter not in (None, *manifest.adapters):
            raise InputError(f"{name} is sent to the adapter {request.adapter!r}, which the target does not list")
        if lacking := [each for each in asked if asked[each] and each not in options_of(DIALECTS[api])]:
            raise InputError(f"{name} has `{lacking[0]}`, which the {api} API does not")
