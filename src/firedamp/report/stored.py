"""Judges a run folder from its stored rows. A run's own result comes from here too, so the two can't differ."""

from msgspec.structs import replace

from firedamp.judge.columns import Columns
from firedamp.judge.floor import lowered
from firedamp.judge.outcomes import judge, with_final_floor
from firedamp.judge.tally import Tally
from firedamp.judge.verdict import summarise
from firedamp.record import journal
from firedamp.record.folder import RunFolder, write_json
from firedamp.record.summary import Summary
from firedamp.spec.errors import InputError


def judge_folder(folder: RunFolder) -> Summary:
    """Rewrites `summary.json`, and leaves the rows as they are."""
    manifest = folder.read_manifest()
    if manifest.ended_at is None:
        # A run that was killed never stored what it had learnt of the floor.
        for rows in folder.rows():
            manifest = replace(manifest, calibration=lowered(manifest.calibration, Columns(rows, manifest)))
    tally = Tally()
    for rows in folder.rows():
        tally.merge(
            Tally.of(judge(rows if manifest.ended_at else with_final_floor(rows, manifest), manifest), manifest)
        )
    found = tally.outcomes.total()
    if manifest.requests is not None and found != manifest.requests:
        # A lost part may have held the one forbidden answer.
        manifest = replace(manifest, stopped=f"its folder holds {found:,} rows of the {manifest.requests:,} written")
    summary = summarise(tally, manifest, journal.read(folder.journal))
    try:
        write_json(folder.summary, summary)
    except OSError as error:
        raise InputError(f"cannot write {folder.summary}: {error.strerror}") from None
    return summary
