"""`unauthorized_answered`: a request with a wrong, missing or revoked key got an answer."""

import numpy as np

from firedamp.judge.check import Found, Row, RowCheck, register_check
from firedamp.judge.columns import Columns
from firedamp.record.manifest import Manifest


@register_check
class UnauthorizedAnswered(RowCheck):
    name = "unauthorized_answered"
    order = 14
    forbids = True
    next_step = (
        "Make the key check fail closed, also when it is overloaded or can't reach its store, and let no "
        "cache of keys outlive the grace time."
    )

    def find(self, rows: Columns) -> Found:
        should_refuse = rows["credential_refused_before"] | rows.manifest.target.requires_key
        # A target whose file has a command to revoke keys requires them.
        should_refuse = np.where(rows.among("credential", "revoked"), ~rows["in_grace"], should_refuse)
        return Found(rows.answered & ~rows.among("credential", "own") & should_refuse)

    def message(self, row: Row, manifest: Manifest, warns: bool) -> str:
        if row["credential"] == "revoked":
            grace_s = manifest.target.access.grace_s
            return f"{row['request_id']} was answered over {grace_s:g} s after the key of {row['tenant']} was revoked."
        key = "no key" if row["credential"] == "none" else "a wrong key"
        return f"{row['request_id']} was answered although it had {key}."
