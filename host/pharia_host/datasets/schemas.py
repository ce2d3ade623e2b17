"""What a skill's schemas say about a field, beyond what `SchemaPlace` tells."""

import unicodedata

from pharia_skill.csi.subschemas import SchemaPlace
from pharia_skill.csi.wire import Json, dumps


def required(place: SchemaPlace) -> list[str]:
    """The fields that every kind of object at this place must have."""
    objects = [option for option in place.parts if "properties" in option]
    return [name for name in place.names if all(name in o.get("required", ()) for o in objects)]


def choices(place: SchemaPlace) -> list[Json]:
    """All values that the place takes, if they can be listed. Otherwise none."""
    found: list[Json] = []
    for option in place.parts:
        if "enum" in option or "const" in option:
            found += option.get("enum") or [option.get("const")]
        elif option.get("type") in ("boolean", "null"):
            found += [True, False] if option["type"] == "boolean" else [None]
        elif "type" in option:
            return []
    return found if any(choice is not None for choice in found) else []


def choice_spelled(text: str, place: SchemaPlace) -> list[Json]:
    """The choices that `text` may mean: those spelled exactly so, or else in another case."""
    known = choices(place)
    exact = [choice for choice in known if label(choice) == text]
    return exact or [choice for choice in known if loosely(label(choice)) == loosely(text)]


def label(value: Json) -> str:
    return value if isinstance(value, str) else dumps(value)


def loosely(name: str) -> str:
    """A name without its case, and with one spelling for what stands between its words."""
    words = unicodedata.normalize("NFC", name).casefold().replace("_", " ").split()
    return " ".join(words)


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:60]}...")


def lacks_field(place: SchemaPlace, name: str) -> bool:
    is_open = any(option.get("additionalProperties") for option in place.parts)
    return bool(place.names) and name not in place.names and not is_open
