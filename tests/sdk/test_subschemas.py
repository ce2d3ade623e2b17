"""The one walker of schemas follows references, and tells names and values from keywords."""

from pharia_skill.csi.subschemas import SchemaPlace, resolve, rewritten, subschemas

TREE = {
    "$ref": "#/$defs/a~1node",
    "$defs": {
        "a/node": {
            "$anchor": "node",
            "type": "object",
            "properties": {
                "default": {"type": "string", "format": "date", "default": {"type": "no"}},
                "next": {"anyOf": [{"$ref": "#node"}, {"type": "null"}]},
                "pair": {"prefixItems": [{"type": "integer"}], "items": {"type": ["boolean"]}},
            },
            "additionalProperties": {"$ref": "#/$defs/a~1node/additionalProperties"},
        }
    },
}


def test_a_place_is_found_through_references_and_unions():
    place = SchemaPlace.of(TREE).member("next").member("next")
    assert place.names == ["default", "next", "pair"] and place.takes("null")
    assert place.member("default").takes("date")
    first, second = place.member("pair").item(0), place.member("pair").item(1)
    assert first.takes("integer") and second.takes("boolean") and not second.takes("integer")


def test_a_circle_a_missing_target_and_a_malformed_part_lead_nowhere():
    assert len(SchemaPlace.of(TREE).member("other").parts) == 1
    assert resolve(TREE, "#/$defs/absent") is resolve(TREE, "#absent") is None
    assert SchemaPlace.of({"properties": [], "anyOf": 1, "$ref": 2}).member("a").parts == []
    assert SchemaPlace.of(None).parts == []


def test_a_property_named_like_a_keyword_is_a_schema_and_a_default_is_none():
    types = [part["type"] for part in subschemas(TREE) if "type" in part]
    assert types == ["object", "string", "null", "integer", ["boolean"]]
    bare = rewritten(TREE, lambda part: {k: v for k, v in part.items() if k != "type"})
    kept = bare["$defs"]["a/node"]["properties"]["default"]
    assert kept == {"format": "date", "default": {"type": "no"}}
    assert TREE["$defs"]["a/node"]["type"] == "object"
