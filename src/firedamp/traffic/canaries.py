"""One run's marks: which of them a request carries, and which show in a reply."""

from firedamp.record.manifest import Manifest
from firedamp.record.rows import Mark, Recipe, request_id
from firedamp.traffic import codes, dye
from firedamp.traffic.codes import CodeKind, Codes
from firedamp.traffic.numbering import Numbering

MAX_MARKS = 256  # foreign ones that are stored for one reply


class Canaries:
    def __init__(self, manifest: Manifest) -> None:
        tenants = [tenant.name for tenant in manifest.scenario.tenants]
        self.nonce = manifest.nonce
        self.dye = dye.invent(manifest.nonce, tenants)
        self._owners = {word: tenant for tenant, words in self.dye.items() for word in words}
        self._dye_shape = dye.shape(dye.syllables_for(len(tenants)))
        self._codes = Codes(manifest.nonce)
        self._numbering = Numbering(manifest.scenario, manifest.seed)

    def planted(self, recipe: Recipe) -> dict[CodeKind, str]:
        """The codes in this request's prompt. The ticket is the attempt's own; the others are its document's."""
        planted: dict[CodeKind, str] = {
            "code": self._codes.issue("code", recipe.document),
            "ticket": self._codes.issue("ticket", recipe.number),
        }
        if recipe.needle_block is not None:
            planted["needle"] = self._codes.issue("needle", recipe.document)
        return planted

    def scan(self, text: str, recipe: Recipe, planted: dict[CodeKind, str]) -> list[Mark]:
        """Each of the run's marks in the text, once, in any letter case."""
        text = text.lower()
        marks: list[Mark] = []
        for code in dict.fromkeys(codes.SHAPE.findall(text)):
            if traced := self._codes.trace(code):
                kind, number = traced
                in_prompt = planted.get(kind) == code
                if in_prompt or len(marks) < MAX_MARKS:
                    marks.append(Mark(code, kind, self._numbering.tenant(number), request_id(number), in_prompt))
        for word in dict.fromkeys(self._dye_shape.findall(text)):
            if owner := self._owners.get(word):
                marks.append(Mark(word, "dye", owner, None, owner == recipe.tenant))
        return marks
