"""The JSON Schema of a job file or a recipe, and the tables of its keys."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from funnelrank.job.section import JsonSchema, Section
from funnelrank.job.syntax import inline
from scripts.reference.markdown import link, split_default, table

_NULL = {"type": "null"}
_TYPE_NAMES = {"string": "text", "object": "mapping", "array": "list", "date-time": "date", "time-span": "duration"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


class _SchemaGenerator(GenerateJsonSchema):
    def default_schema(self, schema: Any) -> JsonSchemaValue:
        """Returns the schema of a key that has a default. It also allows a null, which stands for the default."""
        generated = super().default_schema(schema)
        default = {"default": generated.pop("default")} if "default" in generated else {}
        choices = generated["anyOf"] if generated.keys() == {"anyOf"} else [generated]
        return {"anyOf": choices if _NULL in choices else [*choices, _NULL], **default}

    def tagged_union_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": [self.generate_inner(choice) for choice in schema["choices"].values()]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema(root: type[Section]) -> JsonSchema:
    return {"$schema": _SchemaGenerator.schema_dialect, **root.model_json_schema(schema_generator=_SchemaGenerator)}


def key_tables(root: type[Section]) -> Iterator[str]:
    """Yields a heading and a table for the root, and for each section under it."""
    return _KeyTables(root).blocks()


class _KeyTables:
    def __init__(self, root: type[Section]) -> None:
        schema = json_schema(root)
        self._schemas = {root.__name__: schema, **schema["$defs"]}
        self._sections: dict[str, tuple[type[Section], str]] = {}
        """Each kind of section, with the first path that leads to it."""
        self._find_sections(root, "")

    def blocks(self) -> Iterator[str]:
        for name, (section, path) in self._sections.items():
            level = "###" if "." in path.removesuffix(".NAME") else "##"
            title = f"`{path}`" if path else "Top level"
            yield f"{level} {title}"
            yield self._schemas[name].get("description", "")
            yield table(["Key", "Type", "Default", "Meaning"], self._rows(section))

    def _find_sections(self, annotation: Any, path: str) -> None:
        """Records each kind of section that occurs in the annotation, however deeply."""
        if isinstance(annotation, type) and issubclass(annotation, Section):
            self._sections.setdefault(annotation.__name__, (annotation, path.removeprefix(".")))
            for name, field in annotation.model_fields.items():
                self._find_sections(field.annotation, f"{path}.{field.alias or name}")
        origin = getattr(annotation, "__origin__", None)
        if origin is dict:
            path += ".NAME"
        elif origin is list:
            path += "[]"
        for argument in get_args(annotation):
            self._find_sections(argument, path)

    def _rows(self, section: type[Section]) -> Iterator[list[str]]:
        for name, field in section.model_fields.items():
            key = field.alias or name
            forms = self._forms(self._schemas[section.__name__]["properties"][key])
            yield [f"`{key}`", " or ".join(forms), *_default_and_meaning(section, name, field)]

    def _forms(self, schema: JsonSchema) -> list[str]:
        """Returns each way to write a value, in words."""
        if "anyOf" in schema:
            return self._forms_of_union([choice for choice in schema["anyOf"] if choice != _NULL])
        if "$ref" in schema:
            return [self._link(schema["$ref"].rpartition("/")[2])]
        if schema.get("enum"):
            return [", ".join(f"`{value}`" for value in schema["enum"])]
        if "const" in schema:
            return [f"`{schema['const']}`"]
        kind = schema.get("format") or schema["type"]
        if isinstance(kind, list):
            return [_TYPE_NAMES.get(name) or name for name in kind]
        item_schema = schema.get("items") or schema.get("additionalProperties")
        if isinstance(item_schema, dict):
            forms = self._forms(item_schema)
            items = forms[0] if len(forms) == 1 else f"({' or '.join(forms)})"
            return [f"list of {items}" if kind == "array" else f"mapping to {items}"]
        bounds = [f"{sign} {schema[key]:,}" for key, sign in _BOUNDS.items() if key in schema]
        if "multipleOf" in schema:
            bounds.append(f"a multiple of {schema['multipleOf']}")
        return [f"{_TYPE_NAMES.get(kind, kind)} {', '.join(bounds)}".strip()]

    def _forms_of_union(self, choices: list[JsonSchema]) -> list[str]:
        if len(choices) == 2 and choices[0].get("items") == choices[1] and choices[0].get("minItems") != 2:
            forms = [*self._forms(choices[1]), "a list of them"]
        else:
            forms = []
            for choice in choices:
                forms += self._forms(choice)
        # A name may be all digits, and is text none the less.
        if "text" in forms or "number" in forms:
            forms = [form for form in forms if form != "integer"]
        return list(dict.fromkeys(forms))

    def _link(self, name: str) -> str:
        if name not in self._sections:
            return "any value"
        return link(name.removesuffix("Spec"), self._sections[name][1])


def _default_and_meaning(section: type[Section], name: str, field: FieldInfo) -> tuple[str, str]:
    """Returns the last two cells of a key's row. A default that the description states takes precedence."""
    meaning, stated_default = split_default(field.description or "")
    if field.is_required():
        default = "required"
    elif field.default_factory or isinstance(field.default, Section | None):
        default = ""
    else:
        default = f"`{inline(field.default)}`"
    if section.choice:
        defaults = section.choice.defaults_of(name)
        if defaults:
            meaning += f" Applies only if `{section.choice.key}` is {_alternatives(defaults)}."
            default = _defaults_by_option(defaults)
    return stated_default or default, meaning


def _alternatives(options: Iterable[str]) -> str:
    """Joins the options, as in "`a`, `b` or `c`"."""
    *earlier, last = [f"`{option}`" for option in options]
    return f"{', '.join(earlier)} or {last}" if earlier else last


def _defaults_by_option(defaults: Mapping[str, Any]) -> str:
    """Returns the default that the options share, or else each default with the options that have it."""
    options_by_default: dict[str, list[str]] = {}
    for option, value in defaults.items():
        if value is not None:
            options_by_default.setdefault(f"`{inline(value)}`", []).append(option)
    if len(options_by_default) == 1:
        return next(iter(options_by_default))
    return "; ".join(f"{default} ({', '.join(options)})" for default, options in options_by_default.items())
