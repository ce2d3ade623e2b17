from pharia_skill.testing import ScriptedCsi
from skills.haiku import Input, haiku


def test_the_model_is_asked_about_the_topic():
    csi = ScriptedCsi("Cold rain on the roof\nthe kettle begins to sing\nnobody comes home\n")
    output = haiku(csi, Input(topic="autumn rain"))
    assert "autumn rain" in csi.requests[0].messages[-1].content
    assert output.haiku.splitlines()[-1] == "nobody comes home"
