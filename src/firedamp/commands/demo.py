"""The incident on the lab: the defective engine, then the fixed one."""

from firedamp.cluster.hosting import check_reachable, default_workers, hosting
from firedamp.commands.run import run_new
from firedamp.record.folder import RunFolder
from firedamp.record.store import Location
from firedamp.report.terminal import demo
from firedamp.report.terminal.console import console
from firedamp.report.terminal.progress import TerminalWatcher
from firedamp.runner.options import Options

_ENGINES = {"defective": "lab:stale-pages", "fixed": "lab"}


def run_demo(out: Location | None, ray: str) -> int:
    """Returns the exit status: 0 if it caught the defect and passed the fix."""
    parent = out or RunFolder.named_for("demo").path
    for name in _ENGINES:
        RunFolder(parent / name).check_free()
    check_reachable(ray)
    terminal, summaries = console(), []
    workers = default_workers(ray)
    with hosting(ray, workers):  # once for both runs
        for name, target in _ENGINES.items():
            with TerminalWatcher(findings=False) as watcher:
                options = Options(
                    scenario="incident", target=target, out=parent / name, ray=ray, workers=workers, watcher=watcher
                )
                summary, folder = run_new(options)
            for line in demo.story(name, summary, RunFolder(folder)):
                terminal.print(line, soft_wrap=not terminal.is_terminal)
            if not summary.complete:
                return summary.exit_status
            summaries.append(summary)
    defective, fixed = summaries
    caught = any(finding.kind == "foreign_canary" for finding in defective.findings)
    return 0 if caught and fixed.verdict == "pass" else 1
