"""What each column of a log is for. `prepare` stores that in the metadata of its Arrow field, and `init` reads it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa
from pydantic import BaseModel, ValidationError

from funnelrank.errors import UserError
from funnelrank.parquet.manifest import Manifest

_KEY = b"funnelrank.role"
_DEFINITIONS = b"funnelrank.definitions"


class ColumnRole(BaseModel, frozen=True):
    """A reader ignores the keys that it does not know. Of a role that it does not know, it reads only `type`."""

    role: str
    """`request`, `request_part`, `time`, `label`, `user`, `item`, `key` or `history`; or another, with a `type`."""
    of: str | None = None
    """The column whose earlier values a history lists, or the one column that a counter's `rate` is kept by."""
    type: str | None = None
    """The type of feature, for a column that was computed from what is known at ranking time, as a counter is."""
    group: str | None = None
    """A name for the columns that say much the same, so that their importance is measured together."""

    @property
    def is_counted(self) -> bool:
        """Tells whether the column is a counter's, or the rank of one."""
        return self.role in ("counter", "rate") or (self.role == "list" and self.group is not None)


def with_roles(schema: pa.Schema, roles: Mapping[str, ColumnRole]) -> pa.Schema:
    """Returns the schema with these columns' roles."""
    fields = []
    for field in schema:
        role = roles.get(field.name)
        fields.append(field.with_metadata({_KEY: role.model_dump_json(exclude_none=True)}) if role else field)
    return pa.schema(fields)


def with_definitions(schema: pa.Schema, column: str, definitions: Mapping[str, Any]) -> pa.Schema:
    """Returns the schema with the recipe's definitions on one column. A schema's own metadata is more often lost."""
    index = schema.get_field_index(column)
    field = schema.field(index)
    return schema.set(index, field.with_metadata({**field.metadata, _DEFINITIONS: json.dumps(definitions)}))


def stored_definitions(manifest: Manifest) -> dict[str, Any] | None:
    """Returns the definitions of the recipe that made the files, or None unless one recipe made them all."""
    found = [_definitions_in(schema) for schema in manifest.schemas.values()]
    return found[0] if found and all(definitions == found[0] for definitions in found) else None


def _definitions_in(schema: pa.Schema) -> dict[str, Any] | None:
    for field in schema:
        with suppress(KeyError, TypeError, ValueError):
            return dict(json.loads(field.metadata[_DEFINITIONS]))
    return None


def stored_roles(manifest: Manifest) -> dict[str, ColumnRole]:
    """Returns the role of each column that has one, by its name in `manifest.column_names`. Later files win."""
    roles = {}
    for path, schema in manifest.schemas.items():
        catalogue = manifest.catalogues[path]
        spellings = {leaf.name: catalogue.spelling(leaf) for leaf in catalogue.leaves}
        for field in schema:
            if field.name in spellings and _KEY in (field.metadata or {}):
                role = _parse_role(path, field)
                roles[spellings[field.name]] = role.model_copy(update={"of": spellings.get(role.of or "")})
    return roles


def _parse_role(path: str, field: pa.Field) -> ColumnRole:
    try:
        return ColumnRole.model_validate_json(field.metadata[_KEY])
    except ValidationError:
        raise UserError(
            f'{path}: the metadata {_KEY.decode()} of column "{field.name}" is not a role. Write JSON such as '
            '{"role": "request"}, or remove that metadata.'
        ) from None
