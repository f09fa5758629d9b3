"""The encoding: the tables, features and label means that were fitted to the training data."""

from functools import cached_property, reduce
from operator import or_
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from funnelrank.features.counts import Counts
from funnelrank.features.coverage import Shares
from funnelrank.features.keymaps import Stored, Table
from funnelrank.features.types.base import TYPES, FeatureType, LookedUp, value_columns
from funnelrank.features.types.sequence import History

if TYPE_CHECKING:
    AnyFeature = FeatureType
else:
    AnyFeature = Annotated[reduce(or_, TYPES.values()), Field(discriminator="kind")]


class Encoding(Stored):
    """All that was fitted to the training data before the first step. Everything is sorted by name.

    What is cached follows from `features` alone, so it still holds in a copy that has other tables.
    """

    tables: dict[str, Table]
    features: list[AnyFeature]
    label_means: dict[str, float]
    """Where each task's output starts, and an amount's unit."""
    negative_shares: dict[str, float]
    """The share of all rows on which each task is known not to have happened."""
    shares: dict[str, Shares] = Field(default_factory=dict)
    """By feature, in the sample that was fitted to. Version 1 has none."""
    counts: Counts = Field(default_factory=Counts)

    @cached_property
    def looked_up(self) -> list[LookedUp]:
        return [feature for feature in self.features if isinstance(feature, LookedUp)]

    @cached_property
    def pooled(self) -> list[LookedUp]:
        """The features that give the model one embedding."""
        return [feature for feature in self.looked_up if feature.lookup != "items"]

    @cached_property
    def singles(self) -> dict[str, int]:
        """The features that look up one id in a row at most, each with its place among them."""
        return {name: at for at, name in enumerate(each.name for each in self.looked_up if each.lookup == "single")}

    @cached_property
    def derived(self) -> list[str]:
        return [feature.name for feature in self.features if feature.is_derived]

    @cached_property
    def histories(self) -> list[History]:
        return [feature for feature in self.features if isinstance(feature, History)]

    @property
    def table_bytes(self) -> dict[str, int]:
        """The size of each table's weights, the largest first."""
        sizes = {name: 4 * table.rows * table.dim for name, table in self.tables.items()}
        return dict(sorted(sizes.items(), key=lambda each: -each[1]))

    def describe_size(self) -> str:
        largest, size = next(iter((sizes := self.table_bytes).items()))
        return f'the tables take {sum(sizes.values()) / 2**30:,.1f} GiB ("{largest}" {size / 2**30:,.1f})'

    @cached_property
    def valued(self) -> dict[str, int]:
        """The features that also enter as plain numbers, with their widths."""
        return {feature.name: feature.width for feature in self.features if feature.width}

    @cached_property
    def value_columns(self) -> dict[str, slice]:
        return value_columns(self.features)


NO_FEATURES = Encoding(tables={}, features=[], label_means={}, negative_shares={})
