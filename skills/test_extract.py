from pharia_skill.testing import ScriptedCsi
from skills.extract import Input, Person, extract


def test_the_model_is_held_to_the_schema_of_the_output():
    mei = Person(name="Mei Chen", age=52, occupation="nurse", city=None)
    csi = ScriptedCsi(mei)
    assert extract(csi, Input(text="Mei Chen, a nurse, turned 52.")) == mei
    assert csi.requests[0].params.response_format.schema == Person.model_json_schema()


def test_a_real_model_finds_the_name_and_the_city(host_csi):
    text = "Ada Lovelace, 36, is a mathematician who lives in London."
    person = extract(host_csi, Input(text=text))
    assert (person.name, person.city) == ("Ada Lovelace", "London")
