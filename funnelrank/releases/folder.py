"""The folder that a cycle writes to.

One write of `state.json` makes a decision final. `publish` then brings everything else into line with the state, and
can be interrupted and repeated.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pydantic import TypeAdapter

from funnelrank.job.load import validate
from funnelrank.releases.metrics import metrics_text
from funnelrank.releases.page import render_page
from funnelrank.releases.state import CycleState
from funnelrank.runs.documents import Format
from funnelrank.runs.folder import RunFolder
from funnelrank.runs.lock import locked
from funnelrank.scorer.bundle import MANIFEST, copy_bundle, writing_bundle
from funnelrank.scorer.compatibility import CYCLE_METRICS, add_allowed
from funnelrank.storage import Location
from funnelrank.storage.outputs import require_own_folder

STATE = "state.json"
COMPARISON = Format()
_STATE_FORMAT = Format(checksum_since=1)
_DECISION_FORMAT = Format()
_DECISION = "decision.json"
_ATTEMPT = ".attempt"


@dataclass(frozen=True)
class CycleFolder:
    root: Location

    @property
    def current(self) -> Location:
        return self.root / "current"

    def run(self, period: str) -> RunFolder:
        return RunFolder(self.root / period / "run")

    def bundle(self, period: str) -> Location:
        return self.root / period / "bundle"

    def report(self, period: str) -> Location:
        return self.root / period / "report.html"

    def comparison(self, period: str) -> Location:
        return self.root / period / "comparison.json"

    def read_state(self) -> CycleState:
        file = self.root / STATE
        return validate(TypeAdapter(CycleState), _STATE_FORMAT.read(file), str(file))

    def commit(self, state: CycleState) -> None:
        _STATE_FORMAT.write(self.root / STATE, state.model_dump(exclude_defaults=True), indent=None)
        self.publish(state)

    def publish(self, state: CycleState) -> None:
        """Serves the state's release, prunes, and writes the page, the metrics and then the last decision."""
        if not state.decisions:
            return
        metrics = metrics_text(state)
        if state.served:
            add_allowed(self.current, state.allowed)
            self._serve(self.bundle(state.served.period))
            _write_if_changed(self.current / CYCLE_METRICS, metrics)
        for period in state.discarded:
            self._clear(period)
        _write_if_changed(self.root / "metrics.prom", metrics)
        _write_if_changed(self.root / "index.html", render_page(self.root.name, state))
        decision = state.decisions[-1]
        _write_if_changed(self.root / decision.period / _DECISION, _DECISION_FORMAT.encode(decision.document(), 1))

    def begin_attempt(self, period: str, digest: str) -> None:
        """Removes what an interrupted attempt at the period has left, unless it had the same job and files."""
        marker = self.root / period / _ATTEMPT
        if _read_if_present(marker) != digest:
            self._clear(period)
            marker.write_text(digest)

    def _serve(self, bundle: Location) -> None:
        if _read_if_present(self.current / MANIFEST) != (bundle / MANIFEST).read_text():
            with writing_bundle(self.current) as copy:
                copy_bundle(bundle, copy)

    def _clear(self, period: str) -> None:
        """Deletes all of a period but its decision. The attempt's marker goes first, since it vouches for the rest."""
        folder = self.root / period
        names = [entry.base_name for entry in folder.entries() if entry.base_name != _DECISION]
        for name in sorted(names, key=lambda name: name != _ATTEMPT):
            (folder / name).delete()


@contextmanager
def opening(root: Location, key: str) -> Iterator[tuple[CycleFolder, CycleState]]:
    """Locks the folder, or a new one, and finishes whatever the last process left undone. Errors call it `key`."""
    has_state = root.is_folder() and (root / STATE).is_file()
    require_own_folder(root, "the folder of a cycle", lambda _: has_state, key)
    with locked(root, f"{key}: another cycle or rollback is running in {root}. Wait for it, or stop it.") as guarded:
        folder = CycleFolder(guarded)
        if not (root / STATE).is_file():
            folder.commit(CycleState())
        state = folder.read_state()
        folder.publish(state)
        yield folder, state


def _read_if_present(file: Location) -> str | None:
    return file.read_bytes().decode(errors="replace") if file.is_file() else None


def _write_if_changed(file: Location, text: str) -> None:
    if _read_if_present(file) != text:
        file.write_text(text)
