"""Records the files, users and items that a run trains on. Each worker reads its share of the rows."""

from functools import partial

from funnelrank.evaluation.seen import item_column
from funnelrank.features.encoder import Encoder
from funnelrank.features.encoding import NO_FEATURES
from funnelrank.runs.folder import RunFolder, Setup
from funnelrank.runs.lineage import Lineage, SeenKeys, read_lineage, write_lineage
from funnelrank.stream.pool import streaming
from funnelrank.stream.rows import scoring_rows
from funnelrank.workers.team import Team

_ROWS_AT_ONCE = 2**20
_THREADS = 2


def record_lineage(setup: Setup, team: Team) -> None:
    seen = team.alone(partial(_my_keys, setup, team))
    for theirs in team.to_leader(seen):
        seen = {column: seen[column].with_keys(each.keys, each.halvings) for column, each in theirs.items()}

    def write() -> None:
        lineage = Lineage(rows=setup.train.rows, files=setup.train.fingerprints, seen=seen)
        if setup.warm_start:
            earlier = RunFolder(setup.warm_start.checkpoint.folder.parent.parent)
            lineage = lineage.after(read_lineage(earlier))
        write_lineage(setup.run, lineage)

    team.lead(write)


def _my_keys(setup: Setup, team: Team) -> dict[str, SeenKeys]:
    job, data = setup.job, setup.train
    seen = {column: SeenKeys() for column in (job.data.group, item_column(job, data)) if column and data.has(column)}
    if not seen:
        return seen
    encoder = Encoder(NO_FEATURES, keys=list(seen))
    rows = partial(scoring_rows, encoder.reader(data), data.pieces(), _ROWS_AT_ONCE, team.rank, team.size)
    with streaming(rows, _THREADS, encoder.join) as batches:
        for batch in batches:
            for column, keys in seen.items():
                seen[column] = keys.with_keys(batch.extras[f"key/{column}"].drop_null().to_numpy())
    return seen
