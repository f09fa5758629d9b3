"""The bundle that one worker is serving. A request takes it once, so its whole answer comes from one bundle."""

import threading
from dataclasses import dataclass, replace
from typing import Any, Self

from funnelrank.errors import Error
from funnelrank.features.encoding import CoverageShares
from funnelrank.recipe.state.live import LiveState
from funnelrank.recipe.state.source import open_store
from funnelrank.scorer.bundle import LocalBundle
from funnelrank.scorer.completion import Completer
from funnelrank.scorer.model import ServedModel
from funnelrank.scorer.scorer import Observer, Scorer
from funnelrank.server.metrics import ServerMetrics
from funnelrank.server.openapi import example_request
from funnelrank.server.repeats import RepeatedColumns
from funnelrank.server.stage import Stage
from funnelrank.server.state_metrics import StateMetrics, TimedStore


@dataclass(frozen=True)
class LoadedBundle:
    """A bundle that is ready to score, with what the routes say about it."""

    scorer: Scorer
    info: dict[str, Any]
    schema: dict[str, Any]
    training_shares: dict[str, CoverageShares]
    """Each feature's shares of missing and unknown values in the training data."""
    repeated_columns: RepeatedColumns
    completer: Completer | None = None
    """With a state, it adds the columns that a request leaves out. The `scorer` and `schema` know nothing of that."""

    @classmethod
    def of(cls, model: ServedModel, observer: Observer | None = None) -> Self:
        scorer = Scorer(model, observer)
        return cls(
            scorer, scorer.info, scorer.schema, model.description.encoding.shares, RepeatedColumns(model.encoder)
        )

    @property
    def id(self) -> str:
        return self.info["id"]


class WorkerState:
    """What one worker's threads share: the bundle being served, any state, and the metrics."""

    def __init__(self, stage: Stage, slot: int, store: str | None = None) -> None:
        self.stage = stage
        self.metrics = ServerMetrics(slot)
        self.state_metrics: StateMetrics | None = None
        self.state: LiveState | None = None
        if store:
            self.state_metrics = StateMetrics()
            self.state = LiveState(TimedStore(open_store(store), self.state_metrics.latency))
        self.bundle: LoadedBundle | None = None
        self._loading_lock = threading.Lock()

    def refresh(self) -> None:
        """Loads the bundle that the supervisor has staged, if it differs from the current one."""
        with self._loading_lock:
            while True:
                staged = self.stage.state()
                current_id = self.bundle.id if self.bundle else None
                if not staged.folder or staged.bundle == current_id:
                    return
                try:
                    self.bundle = self._load(ServedModel(LocalBundle(staged.folder), str(staged.bundle)))
                except (Error, OSError):
                    if self.stage.state().folder == staged.folder:  # otherwise it was removed for a newer one
                        raise

    def _load(self, model: ServedModel) -> LoadedBundle:
        bundle = LoadedBundle.of(model, self.metrics.observer(model))
        Scorer(model).score(**example_request(bundle.schema))  # warms the model, and is not counted
        return replace(bundle, completer=Completer(model.description, self.state)) if self.state else bundle
