"""How fast one worker can be fed, with no model to wait for."""

import time
from functools import partial
from typing import Any

from funnelrank.features.encoder import Encoder
from funnelrank.features.fitting.fit import fit_encoding
from funnelrank.job.schema import Job
from funnelrank.parquet.manifest import Manifest
from funnelrank.stream.pool import default_threads, streaming
from funnelrank.stream.rows import sampled, training_rows
from funnelrank.stream.schedule import Schedule, choose_order

_MOST_SECONDS = 10


def stream_speed(job: Job, manifest: Manifest) -> dict[str, Any]:
    """Streams an epoch, or as much of it as the time allows. Rows count as `train` counts them: after sampling."""
    encoder = Encoder(encoding := fit_encoding(job, manifest), job.graph, job.data.weight)
    schedule = Schedule(manifest, choose_order(job, manifest, encoding))
    cores = job.launch.share_of_cores(job.launch.workers[1])
    threads, rows, began = job.data.threads or default_threads(cores), 0, time.perf_counter()
    steps = range(schedule.steps_per_epoch)
    stream = partial(training_rows, encoder.reader(manifest), schedule, steps, 0, 1, job.thinning)
    with streaming(stream, threads, lambda runs: sampled(encoder.join(runs))) as batches:
        for batch in batches:
            rows += len(batch)
            if (seconds := time.perf_counter() - began) > _MOST_SECONDS:
                break
    return {"rows_per_second": rows / seconds, "rows": rows, "seconds": seconds, "threads": threads}
