"""All that `export` settles before its workers start."""

from dataclasses import dataclass

from funnelrank.features.encoding import Encoder, Encoding
from funnelrank.job.schema import Job
from funnelrank.parquet.manifest import Manifest
from funnelrank.runs.folder import RunFolder
from funnelrank.serving.bundle import Description
from funnelrank.serving.fusion import Fusion
from funnelrank.serving.tables import Precision
from funnelrank.storage import Location


@dataclass(frozen=True)
class Export:
    job: Job
    run: RunFolder
    encoding: Encoding
    fusion: Fusion | None
    out: Location
    precision: Precision
    measured_on: tuple[Encoder, Manifest] | None

    def description(self, step: int) -> Description:
        tasks, data = self.job.tasks, self.job.data
        return Description(
            step=step, tasks=tasks, group=data.group, weight=data.weight, encoding=self.encoding, fusion=self.fusion
        )
