"""What a run starts from: its settings, and any `run.warm_start`. It is settled before any worker starts."""

import logging

from funnelrank.errors import Error, UserError, listing
from funnelrank.features.encoding import Encoding
from funnelrank.features.fit import fit_encoding
from funnelrank.features.growth import Earlier
from funnelrank.job.schema import Job
from funnelrank.parquet.manifest import Manifest
from funnelrank.runs.differences import changed_keys, inherited
from funnelrank.runs.folder import RunFolder, WarmStart
from funnelrank.storage import locate

log = logging.getLogger(__name__)


def settled(job: Job, data: Manifest) -> Job:
    """The job as it would train. What it leaves out comes from the run in `run.dir`, or else from the rows."""
    job = job.model_copy(update={"train": job.train.sized_for(data.rows)})
    try:
        run = RunFolder(locate(job.run.dir))
        if not run.has_checkpoint():
            return job
        stored = run.job()
    except Error as error:  # `check` and `plan` can do without the folder, and `train` will fail on it
        log.warning("run.dir is taken to hold no run. %s", error)
        return job
    sections = {name: inherited([name], getattr(stored, name), getattr(job, name)) for name in ("train", "embeddings")}
    resumed = job.model_copy(update=sections)
    if kept := [f"{key}={value}" for key, _, value in changed_keys([], job.resolved(), resumed.resolved())]:
        log.info("The run keeps its own settings, which the job leaves out: %s.", ", ".join(kept))
    return resumed


def plan_start(job: Job, data: Manifest) -> tuple[Encoding, WarmStart | None]:
    """A new run's encoding. For a warm start it is the earlier run's, grown to fit, and comes with its checkpoint."""
    if not job.run.warm_start:
        return fit_encoding(job, data), None
    source = RunFolder(locate(job.run.warm_start))
    if source.root.resolved() == locate(job.run.dir).resolved():
        raise UserError("run.warm_start: is run.dir itself. Give each day's run a folder of its own.")
    try:
        earlier, checkpoint = Earlier(source.job(), source.encoding()), source.checkpoints.best()
    except UserError as error:
        raise UserError(f"run.warm_start: {error}") from error
    encoding = fit_encoding(job, data, earlier)
    before, after = _plugin_inputs(earlier.job, earlier.encoding), _plugin_inputs(job, encoding)
    for key in sorted(before.keys() & after.keys()):
        if before[key] != after[key]:
            raise UserError(
                f"run.warm_start: {key} is a module of your own, whose input columns cannot be matched by name, and "
                f"its features have changed: {listing(sorted(before[key] ^ after[key]))}. Undo that, or train "
                "without run.warm_start."
            )
    log.info("Warm start from %s.", checkpoint.folder)
    features = [{each.name for each in side.features} for side in (earlier.encoding, encoding)]
    for kind, (old, new) in {"features": features, "tasks": [set(earlier.job.tasks), set(job.tasks)]}.items():
        for change, names in {"added": new - old, "removed": old - new}.items():
            if names:
                log.info("Warm start: %s %s: %s.", kind, change, ", ".join(sorted(names)))
    return encoding, WarmStart(checkpoint, earlier.encoding)


def _plugin_inputs(job: Job, encoding: Encoding) -> dict[str, set[str]]:
    """The features that each of the user's own modules reads directly."""
    model = job.model
    readers = {
        f"model.experts.{owner}.{expert.name}": expert.features
        for owner, experts in (model.experts or {}).items()
        for expert in experts
        if expert.is_plugin
    }
    if model.tower.is_plugin and model.sharing in ("embedding", "gated"):
        readers["model.tower"] = None
    ranked = [each for each in encoding.features if not job.features[each.source].role]
    return {
        key: {each.name for each in ranked if sources is None or each.source in sources}
        for key, sources in readers.items()
    }
