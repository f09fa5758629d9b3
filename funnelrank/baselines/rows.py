"""The bounded samples that the baseline learns from and chooses on."""

import logging

import numpy as np

from funnelrank.baselines.inputs import cells_in_a_row
from funnelrank.features.batch import Batch, collate
from funnelrank.features.encoding import Encoder
from funnelrank.parquet.manifest import Manifest
from funnelrank.parquet.sample import read_sample

log = logging.getLogger(__name__)
_TRAINING_SCALE = 4
_HELD_OUT_SHARE = 0.1


def training_rows(encoder: Encoder, manifest: Manifest) -> Batch:
    batch = _sample(encoder, manifest, _TRAINING_SCALE)
    if batch.rows < manifest.rows:
        log.warning(
            "data.train: the baseline's trees are fitted in memory, so it samples %s of the %s rows.",
            *(f"{batch.rows:,}", f"{manifest.rows:,}"),
        )
    return batch


def validation_rows(encoder: Encoder, manifest: Manifest) -> Batch:
    return _sample(encoder, manifest, 1)


def hold_out(batch: Batch, encoder: Encoder, seed: int) -> tuple[Batch, Batch]:
    """The rows to learn from, and a random tenth to choose on."""
    held = np.random.default_rng(seed).permutation(batch.rows) < int(_HELD_OUT_SHARE * batch.rows)
    return collate([batch.source.filter(~held)], encoder), collate([batch.source.filter(held)], encoder)


def _sample(encoder: Encoder, manifest: Manifest, scale: int) -> Batch:
    cells = cells_in_a_row(encoder, len(encoder.encoding.label_means))
    return collate(list(read_sample(encoder.reader(manifest), cells, scale)), encoder)
