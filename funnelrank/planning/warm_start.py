"""The run that `run.warm_start` names, and what a new run takes from it."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from funnelrank.errors import UserError, listing
from funnelrank.features.encoding import Encoding
from funnelrank.features.keymaps import Direct, Hashed, Table
from funnelrank.features.types.base import EmbeddedFeature, FeatureType
from funnelrank.job.schema import Forgetting, Job
from funnelrank.parquet.columns import KeyKind
from funnelrank.parquet.manifest import Manifest
from funnelrank.planning.forgetting import without_idle_keys
from funnelrank.planning.plan import WarmStart
from funnelrank.planning.scan import Scan
from funnelrank.runs.checkpoints import SavedCheckpoint
from funnelrank.runs.folder import RunFolder
from funnelrank.runs.lineage import Lineage, read_lineage
from funnelrank.storage import locate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WarmStartSource:
    """What the run that a warm start begins from has stored, less the keys that the new run forgets."""

    job: Job
    encoding: Encoding
    checkpoint: SavedCheckpoint
    lineage: Lineage
    hidden_ids: dict[str, float]
    stored_tables: dict[str, Table] = field(default_factory=dict)
    """The tables as the checkpoint has them, before anything was forgotten."""

    @property
    def key_kinds(self) -> dict[str, KeyKind]:
        return {name: table.keys for name, table in self.encoding.tables.items() if not isinstance(table, Direct)}

    @property
    def text_rules(self) -> dict[str, bool]:
        """`cleans_text`, for each table that has text keys."""
        keyed = (table for table in self.encoding.tables.values() if not isinstance(table, Direct))
        return {table.name: table.cleans_text for table in keyed if table.keys == "text"}

    def without_counts_of(self, names: frozenset[str]) -> "WarmStartSource":
        """Returns the source as if these features had had no counts."""
        counts = self.encoding.counts
        kept = {name: counted for name, counted in counts.features.items() if name not in names}
        encoding = self.encoding.model_copy(update={"counts": counts.model_copy(update={"features": kept})})
        return replace(self, encoding=encoding)

    def refitted(self, features: Iterable[FeatureType], tables: Mapping[str, Table]) -> frozenset[str]:
        """Returns those of a new run's features that this run had with another fit, or with another kind of id."""
        old_features = {feature.name: feature for feature in self.encoding.features}
        key_kinds = self.key_kinds
        rekeyed = {
            name
            for name, table in tables.items()
            if isinstance(table, Hashed) and table.keys != key_kinds.get(name, table.keys)
        }
        names = set()
        for feature in features:
            old = old_features.get(feature.name)
            is_rekeyed = isinstance(feature, EmbeddedFeature) and feature.table in rekeyed
            if old and (is_rekeyed or not feature.has_fit_of(old)):
                names.add(feature.name)
        return frozenset(names)

    def with_partition_types(self, manifest: Manifest) -> Manifest:
        """Returns the manifest with each partition column in the key type of its table."""
        features, key_kinds = self.encoding.looked_up, self.key_kinds
        text = [feature.name for feature in features if key_kinds.get(feature.table) == "text"]
        return manifest.with_partitions(text, numbers=[feature.name for feature in features])


def load_source(scan: Scan) -> WarmStartSource | None:
    """Opens the job's `run.warm_start`, if it has one. It refuses a model that was trained on the validation rows."""
    if not scan.job.run.warm_start:
        return None
    run = RunFolder(locate(scan.job.run.warm_start))
    if run.root.resolved() == scan.run.root.resolved():
        raise UserError("run.warm_start: is the same folder as run.dir. Give the new run another run.dir.")
    try:
        source = _read_source(run, scan.job.run.forgetting)
    except UserError as error:
        raise UserError(f"run.warm_start: {error}") from error
    if scan.valid and not scan.valid.side:
        learnt = source.lineage.learnt_from(scan.valid, scan.job.tasks)
        shared = [str(file.location) for file in scan.valid.files_among(learnt)]
        if shared:
            raise UserError(
                f"data.valid: the model of run.warm_start was trained on {listing(shared, 2)}, or on a copy, so the "
                "validation metrics would be too good. Give other files, or hold out a share of the new rows with "
                "data.valid: 0.1."
            )
    return source


def _read_source(run: RunFolder, forgetting: Forgetting | None) -> WarmStartSource:
    job, stored, checkpoint = run.job(), run.encoding(), run.checkpoints.best()
    encoding = without_idle_keys(stored, checkpoint, forgetting) if forgetting else stored
    lineage = read_lineage(run).a_period_later(forgetting)
    return WarmStartSource(job, encoding, checkpoint, lineage, run.order().hidden_ids, stored.tables)


def plan_warm_start(job: Job, encoding: Encoding, train: Manifest, source: WarmStartSource) -> WarmStart:
    """Returns what the workers load before the first step. `encoding` is the source's, grown to fit the new data."""
    _require_same_plugin_inputs(job, encoding, source)
    log.info("Warm start from %s.", source.checkpoint.folder)
    _log_changes("features", _feature_names(source.encoding), _feature_names(encoding))
    _log_changes("tasks", set(source.job.tasks), set(job.tasks))
    counts_kept = 0.5 ** (1 / job.run.counts_half_life)
    if source.encoding.counts.features and train.files_among(source.lineage.learnt_from(train, job.tasks)):
        log.info("Warm start: the counts restart from zero, because they already include labels from data.train.")
        counts_kept = 0.0
    refitted = source.refitted(encoding.features, encoding.tables)
    if refitted:
        log.info(
            "Warm start: these features are fitted again, and their weights start afresh, because their earlier fit "
            "saw too little or no longer covers the data: %s.",
            ", ".join(sorted(refitted)),
        )
    stored = source.encoding.model_copy(update={"tables": source.stored_tables})
    forget_after = job.run.forgetting.after if job.run.forgetting else None
    return WarmStart(source.checkpoint, stored, counts_kept, refitted, forget_after)


def _feature_names(encoding: Encoding) -> set[str]:
    return {feature.name for feature in encoding.features}


def _log_changes(kind: str, old: set[str], new: set[str]) -> None:
    for change, names in {"added": new - old, "removed": old - new}.items():
        if names:
            log.info("Warm start: %s %s: %s.", kind, change, ", ".join(sorted(names)))


def _require_same_plugin_inputs(job: Job, encoding: Encoding, source: WarmStartSource) -> None:
    before = _plugin_inputs(source.job, source.encoding)
    after = _plugin_inputs(job, encoding)
    for key in sorted(before.keys() & after.keys()):
        if before[key] != after[key]:
            raise UserError(
                f"run.warm_start: {key} is a plug-in module, whose input columns cannot be matched by name, and its "
                f"features have changed: {listing(sorted(before[key] ^ after[key]))}. Undo that change, or train "
                "without run.warm_start."
            )


def _plugin_inputs(job: Job, encoding: Encoding) -> dict[str, set[str]]:
    """Returns the features that each of the user's own modules reads directly."""
    model = job.model
    sources_by_module = {
        f"model.experts.{owner}.{expert.name}": expert.features
        for owner, experts in (model.experts or {}).items()
        for expert in experts
        if expert.is_plugin
    }
    if model.tower.is_plugin and model.sharing in ("embedding", "gated"):
        sources_by_module["model.tower"] = None
    ranked = [feature for feature in encoding.features if not job.features[feature.source].role]
    return {
        key: {feature.name for feature in ranked if sources is None or feature.source in sources}
        for key, sources in sources_by_module.items()
    }
