import pytest

from pharia_skill.registry import RegistryError
from pharia_skill.registry.reference import Reference

DIGEST = "sha256:" + "0" * 64


@pytest.mark.parametrize(
    ("text", "full"),
    [
        ("ghcr.io/acme/skills/greet:v1", "ghcr.io/acme/skills/greet:v1"),
        ("localhost/greet", "localhost/greet:latest"),
        ("[::1]:5000/greet:1.2", "[::1]:5000/greet:1.2"),
        (f"localhost:5000/greet:v1@{DIGEST}", f"localhost:5000/greet@{DIGEST}"),
        ("greet", "home.example/team/greet:latest"),
        ("greet.v2:beta", "home.example/team/greet.v2:beta"),
        ("other/greet", "home.example/other/greet:latest"),
    ],
)
def test_a_short_reference_is_completed_and_a_full_one_is_kept(text, full):
    assert str(Reference.parse(text, "home.example", "/team/")) == full


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("greet", "names no registry"),
        ("a.example/Greet", "lower-case"),
        ("a.example/../greet", "lower-case"),
        ("a.example/", "lower-case"),
        ("a.example/greet:", "cannot be a tag"),
        ("a.example/greet@sha256:12", "no digest"),
        ("a.example:99999/greet", "is a host such as"),
        ("https://a.example/greet", "no scheme"),
        ("ada:hunter2@a.example/greet", "or credentials"),
    ],
)
def test_a_bad_reference_is_explained(text, cause):
    with pytest.raises(RegistryError, match=cause) as refusal:
        Reference.parse(text)
    assert "hunter2" not in str(refusal.value)
