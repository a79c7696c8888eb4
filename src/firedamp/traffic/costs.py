"""Learns what the parts of a prompt cost from the target's own `usage`. There is no tokenizer."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import asdict, replace

from firedamp.record.manifest import Cost, Costs, Manifest, Miscount
from firedamp.record.rows import Part, Record
from firedamp.traffic.filler import marked_blocks

_BASE_ERROR_SHARE = 0.002
# A count further than this from ours is the target's fault, such as a cut prompt, and must not widen our allowance.
_CREDIBLE_ERROR_SHARE = 0.05
_SAME_COUNT_SHARE = 0.02
_CORPUS_ERROR_SHARE = 0.02  # a passage may cost a token more or less beside another
_TOKENS_A_BYTE = 0.3
_MOST_TO_ESTIMATE = 8
_MOST_QUESTION_ERROR_TOKENS = 100
_USUAL_WORD_TOKENS, _MOST_WORD_TOKENS = 6, 16


def has_credible_count(record: Record) -> bool:
    """Whether the target counted the prompt, as any tokenizer might."""
    return 1 / _MOST_TO_ESTIMATE < (record.server_prompt_tokens or 0) / record.prompt_tokens < _MOST_TO_ESTIMATE


def count_gap(one: Record, other: Record) -> int:
    """Returns by how many tokens more than rounding the target's counts of two prompts of one length differ."""
    fewer, more = sorted(record.server_prompt_tokens or 0 for record in (one, other))
    return max(0, more - round(fewer * (1 + _SAME_COUNT_SHARE))) if fewer else 0


def in_doubt(costs: Costs, miscount: Miscount) -> Costs:
    """Widens the error so that it holds whichever of the two counts is true."""
    fewer, more = sorted((miscount.streamed_tokens, miscount.unstreamed_tokens))
    doubt = 1 - fewer / more if more < _MOST_TO_ESTIMATE * fewer else 0.0  # else one is absurd, and was not learnt from
    return replace(costs, estimated=True, error_share=min(costs.error_share + doubt, 1 - 1 / _MOST_TO_ESTIMATE))


def learn(records: Sequence[Record], tenants: Sequence[str], alike: Mapping[str, str]) -> Costs:
    """Fits each tenant's fixed and block costs, and the costs of padding and needle, which all tenants share.

    `alike` names, for some tenants, an earlier one with the same fixed cost.
    """
    counted = [
        r for r in records if r.server_prompt_tokens and r.ask in ("echo", "free") and not r.parts and not r.tools
    ]
    learnt: dict[str, Cost] = {}
    spans = []
    plain_by_tenant: dict[str, list[Record]] = {tenant: [] for tenant in tenants}
    for record in counted:
        if record.tenant in plain_by_tenant and not record.pad_words and record.needle_block is None:
            plain_by_tenant[record.tenant].append(record)
    for tenant, plain in plain_by_tenant.items():
        blocks, counts = [record.blocks for record in plain], [record.server_prompt_tokens or 0.0 for record in plain]
        if same := learnt.get(alike.get(tenant, "")):
            blocks, counts = [0, *blocks], [same.fixed, *counts]
        if len(set(blocks)) > 1:
            block, fixed = np.polyfit(blocks, counts, 1)
            if Cost().block / 4 < block < Cost().block * 8:  # a constant or made-up `usage` teaches nothing
                learnt[tenant] = Cost(round(float(fixed), 4), round(float(block), 4))
                spans.append((max(blocks) - min(blocks)) * float(block))
    extras: dict[str, float] = {}
    for record in counted:
        if cost := learnt.get(record.tenant):
            rest = (record.server_prompt_tokens or 0) - cost.fixed - record.blocks * cost.block
            if rest > 0 and record.pad_words and record.needle_block is None:
                extras["pad_word"] = round(rest / record.pad_words, 4)
            elif rest > 0 and record.needle_block is not None and not record.pad_words:
                extras["needle"] = round(rest, 4)
    costs = {tenant: replace(cost, **extras) for tenant, cost in learnt.items()}
    if len(costs) < len(tenants):
        return Costs(costs)
    # A count is a whole number, so a slope fitted over a short span may be off by one part in that span.
    return Costs(
        costs,
        estimated=False,
        error_share=_BASE_ERROR_SHARE + 1 / min(spans),
        error_tokens=4 if len(extras) == 2 else 64,
    )


def learn_parts(costs: Costs, records: Sequence[Record]) -> Costs:
    """From probes that hold one part each. A part without blocks shows its kind's own cost."""
    learnt: dict[str, float] = {}
    owners: dict[str, Cost] = {}
    wanted = set()
    for record in sorted((r for r in records if r.parts), key=lambda r: r.parts[0].blocks):
        part = record.parts[0]
        name = (part.owner or "public_block") if part.blocks else part.kind
        wanted.add(name)
        if record.server_prompt_tokens and not costs.estimated:
            cost = costs.of(record.tenant)
            rest = record.server_prompt_tokens - cost.fixed - record.blocks * cost.block
            if not part.blocks:
                learnt[name] = round(rest, 4)
            elif not part.owner:
                learnt |= (
                    {name: round((rest - learnt["public"]) / part.blocks, 4)}
                    if rest > learnt.get("public", rest)
                    else {}
                )
            elif "shared" in learnt and rest > learnt["shared"]:
                owners[name] = replace(cost, block=round((rest - learnt["shared"]) / part.blocks, 4))
    costs = replace(costs, tenants=costs.tenants | owners, parts=replace(costs.parts, **learnt))
    return costs if wanted <= {*learnt, *owners} else replace(costs, estimated=True, error_share=Costs().error_share)


def learn_question(costs: Costs, record: Record) -> Costs:
    """Corrects what a task's question costs, from a prompt that was priced by these costs."""
    error = (record.server_prompt_tokens or 0) - record.prompt_tokens
    if costs.estimated or not record.server_prompt_tokens or abs(error) > _MOST_QUESTION_ERROR_TOKENS:
        return costs
    return replace(costs, questions=costs.questions | {record.ask: costs.questions[record.ask] + error})


def learn_ticket_word(costs: Costs, record: Record) -> Costs:
    """Notes what a tenant's ticket word costs, from a prompt that held it and was priced without."""
    tokens = _USUAL_WORD_TOKENS if costs.estimated else (record.server_prompt_tokens or 0) - record.prompt_tokens
    if not 0 < tokens <= _MOST_WORD_TOKENS:
        return costs
    return replace(costs, tenants=costs.tenants | {record.tenant: replace(costs.of(record.tenant), ticket_word=tokens)})


def with_passages(costs: Costs, passages: Sequence[str], records: Sequence[Record] = ()) -> Costs:
    """Adds what each passage costs: by the probe that held it, or else at the mean rate of those that were counted."""
    counted = {}
    for record in records if not costs.estimated else ():
        cost = costs.of(record.tenant)
        if (tokens := (record.server_prompt_tokens or 0) - cost.fixed - record.blocks * cost.block) >= 1:
            counted[record.parts[0].document] = round(tokens, 4)
    sizes = [len(passage.encode()) for passage in passages]
    a_byte = sum(counted.values()) / sum(sizes[at] for at in counted) if counted else _TOKENS_A_BYTE
    costs = replace(costs, passages=[counted.get(at, max(1.0, size * a_byte)) for at, size in enumerate(sizes)])
    if not records:
        return costs
    if len(counted) < len(passages):
        return replace(costs, estimated=True, error_share=max(costs.error_share, Costs().error_share))
    return replace(costs, error_share=max(costs.error_share, _CORPUS_ERROR_SHARE))


def of_block(costs: Costs, part: Part) -> float:
    return costs.of(part.owner).block if part.owner else costs.parts.public_block


def of_each(costs: Costs, parts: Sequence[Part]) -> list[float]:
    """A session has a hundred parts and prices them at each turn, so this looks each cost up once."""
    kinds, pad_word = asdict(costs.parts), costs.pad_word
    blocks = {owner: costs.of(owner).block if owner else costs.parts.public_block for owner in {p.owner for p in parts}}
    return [
        (costs.passages[part.document] if part.kind == "passage" else kinds[part.kind])
        + part.blocks * blocks[part.owner]
        + (part.pad_words + part.reply_words) * pad_word
        for part in parts
    ]


def of_parts(costs: Costs, parts: Sequence[Part], tools: bool = False) -> float:
    return tools * costs.parts.tools + (sum(of_each(costs, parts)) if parts else 0)


def sized(manifest: Manifest, part: Part, tokens: float) -> Part:
    """The part, filled to this length."""
    costs = manifest.costs
    room, block = max(0.0, tokens - of_parts(costs, [part])), of_block(costs, part)
    blocks = marked_blocks(costs, int(room / block)) if part.owner or manifest.generator > 1 else 0
    return replace(part, blocks=blocks, pad_words=round((room - blocks * block) / costs.pad_word))


def confirm(costs: Costs, records: Sequence[Record]) -> Costs:
    """Widens the allowance to twice the worst error on prompts that the fit has not seen."""
    errors = [
        (abs(record.server_prompt_tokens - record.prompt_tokens) - costs.error_tokens) / record.prompt_tokens
        for record in records
        if record.server_prompt_tokens and record.own_code
    ]
    credible = [2 * error for error in errors if error < _CREDIBLE_ERROR_SHARE]
    return replace(costs, error_share=max([costs.error_share, *credible]))
