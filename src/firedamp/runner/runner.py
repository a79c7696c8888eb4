"""Sets a run up for any command: its checks, consent, first probes, and the hosts of its workers."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import uvloop
from msgspec.structs import replace

from firedamp.chaos.access import all_steps, check_changes
from firedamp.chaos.healing import guarded, locked
from firedamp.chaos.health import NodeHealth
from firedamp.chaos.plan_checks import check_nodes, check_plan
from firedamp.cluster.hosting import default_workers, hosting, is_cluster, joined
from firedamp.drive.budget import Budget
from firedamp.drive.timeline import Timeline
from firedamp.drive.worker_pool import WorkerPool
from firedamp.experiments.reuse_plan import plan_reuse_audits
from firedamp.record.folder import RunFolder
from firedamp.record.manifest import Manifest, ModelFacts
from firedamp.record.rows import Record, to_table
from firedamp.runner import consent
from firedamp.runner.episodes.fit import check_episode
from firedamp.runner.file_limit import check_file_limit
from firedamp.runner.first_probes import Prober
from firedamp.runner.interrupts import Interrupts
from firedamp.runner.load import Load
from firedamp.runner.options import Options
from firedamp.runner.preparation import Prepared
from firedamp.runner.targets import is_lab
from firedamp.spec.errors import InputError
from firedamp.traffic.corpus import read_corpus, sizes_for
from firedamp.traffic.recipes import Recipes


@dataclass
class Start:
    """Where one run begins. A command that makes several runs carries its budget and numbers on in this."""

    prepared: Prepared
    budget: Budget
    timeline: Timeline
    next_serial: int = 0
    probes: list[Record] = field(default_factory=list)


class Runner:
    """Sets up the runs of one command.

    The command calls, in order: `checked`, `admit`, `joined`, `probe`, `hosted` and `load`. `loaded` does the last four
    for a single run. The command then gives the `Load` its own steps.
    """

    def __init__(self, options: Options, interrupts: Interrupts | None = None) -> None:
        self.options = options
        self.interrupts = interrupts or Interrupts()
        self._where, self._workers = options.ray, options.workers

    def checked(self, prepared: Prepared) -> Prepared:
        """Completes the manifest of a new run, and raises if that run can't or may not be made."""
        target, scenario = _in_full(self.options.target), _in_full(self.options.scenario or "")
        manifest = replace(prepared.manifest, target_given=target, scenario_given=scenario)
        check_episode(manifest)
        if manifest.scenario.corpus:
            sizes = sizes_for(max(Recipes(each).longest_prompt for each in manifest.by_model().values()))
            manifest = replace(manifest, corpus=read_corpus(manifest.scenario.corpus, sizes))
        prepared = prepared._replace(manifest=replace(manifest, reuse_audits=plan_reuse_audits(manifest)))
        check_changes(prepared.manifest, prepared.keys)
        self.check_possible(prepared)
        if manifest.load_only:
            self.options.watcher.say("Warning: answers are NOT verified (--load-only).")
        for warning in consent.warnings(prepared.manifest, prepared.keys):
            self.options.watcher.say(f"Warning: {warning}")
        return prepared

    def check_possible(self, prepared: Prepared) -> None:
        """Raises if the target bars the run, its plan doesn't fit, or it would need too many open files."""
        consent.check_allowed(prepared.manifest)
        check_plan(prepared.manifest, prepared.keys)
        if not is_cluster(where := self._where):  # a cluster's nodes have limits of their own
            check_file_limit(prepared.manifest, self._workers or default_workers(where), in_one_process=where == "off")

    def must_ask(self, manifest: Manifest) -> bool:
        return consent.must_ask(manifest, own_lab=is_lab(self.options.target)) and not self.options.yes

    def admit(self, prepared: Prepared, lines: Iterable[str]) -> None:
        """Raises unless there is consent to these lines, where that is needed, and the plan's nodes are up."""
        confirm = self.options.confirm
        if self.must_ask(prepared.manifest) and not (confirm and confirm(list(lines))):
            raise InputError("this run needs consent, so nothing was sent; answer yes at a terminal, or give --yes")
        check_nodes(prepared.manifest, NodeHealth(prepared.manifest.target, prepared.keys))

    @contextlib.contextmanager
    def joined(self, prepared: Prepared) -> Iterator[None]:
        """Joins the Ray cluster, if one was named, and checks its nodes."""
        with joined(self._where, prepared.manifest.target, prepared.keys, self.options.watcher.say) as self._nodes:
            self.interrupts.listen()
            yield

    def probe(self, start: Start) -> None:
        """Sends the first probes, and notes in `start` what they learnt."""
        self.options.watcher.update("probing", 0, {}, 0, [])
        start.probes = []
        manifest = start.prepared.manifest
        for name, seen in manifest.by_model().items():
            if name is None:
                manifest = replace(self._probe_model(start, seen, None), models=manifest.models)
            elif not (self.interrupts.reason or manifest.stopped):
                learnt = self._probe_model(start, seen, name)
                model = replace(manifest.models[name], **{f: getattr(learnt, f) for f in ModelFacts.__struct_fields__})
                manifest = replace(manifest, models=manifest.models | {name: model}, stopped=learnt.stopped)
        if self.interrupts.reason or manifest.stopped:
            self._where = "off"  # nothing more will be sent, so Ray need not start
        self._workers = self._workers or default_workers(self._where, self._nodes)
        start.prepared = start.prepared._replace(manifest=replace(manifest, workers=self._workers))

    def _probe_model(self, start: Start, seen: Manifest, name: str | None) -> Manifest:
        prepared = start.prepared._replace(manifest=replace(seen, models={}))
        prober = Prober(prepared, start.budget, start.timeline, start.next_serial)
        try:
            return uvloop.run(prober.run(self.interrupts))
        finally:
            start.next_serial = prober.next_serial
            start.probes += [replace(record, model=name) for record in prober.records]

    @contextlib.contextmanager
    def hosted(self) -> Iterator[None]:
        """Makes room for workers, which end with the block. A block within another shares its Ray."""
        with hosting(self._where, self._workers or 1, self._nodes) as self._host:
            self.interrupts.listen()
            yield

    @contextlib.contextmanager
    def load(self, start: Start, folder: RunFolder) -> Iterator[Load]:
        """Holds the folder's journal, with a guardian if the run may leave anything to undo."""
        manifest, keys = start.prepared.manifest, start.prepared.keys
        with (guarded if manifest.plan or any(all_steps(manifest)) else locked)(folder.journal):
            path = folder.path.absolute()
            pool = WorkerPool(self._host, manifest, keys, path, start.budget, start.timeline, start.next_serial)
            yield Load(pool, folder, self.options.watcher, self.interrupts, start.prepared, to_table(start.probes))

    @contextlib.contextmanager
    def loaded(self, prepared: Prepared, folder: RunFolder) -> Iterator[Load]:
        """Takes a single new run from consent to its `Load`."""
        with self.joined(prepared):
            start = Start(prepared, Budget(self.options.max_total_tokens), Timeline(prepared.manifest.scenario))
            self.probe(start)
            with self.hosted():
                folder.create(start.prepared.manifest)
                with self.load(start, folder) as load:
                    yield load


def _in_full(given: str) -> str:
    """A file's absolute path, or else the text as it is."""
    path = Path(given).expanduser()
    return str(path.absolute()) if "://" not in given and not is_lab(given) and path.is_file() else given
