from pharia_skill import AgentInput, AgentMessage, ToolCall
from pharia_skill.testing import MessageRecorder, ScriptedCsi
from skills.assistant import assistant


def ask(csi, question):
    recorder = MessageRecorder()
    assistant(csi, recorder, AgentInput(messages=[AgentMessage(role="user", content=question)]))
    return [message.content for message in recorder.messages()]


def test_the_results_of_the_tools_go_back_to_the_model():
    calls = [
        ToolCall("a", "weekday", {"day": "1969-07-20"}),
        ToolCall("b", "convert_length", {"value": 2, "from_unit": "miles", "to_unit": "km"}),
    ]
    csi = ScriptedCsi(calls, "A Sunday, and about 3.2 km.")
    assert ask(csi, "When was the moon landing, and what are 2 miles?") == [
        "A Sunday, and about 3.2 km."
    ]
    assert [message.content for message in csi.requests[1].messages[-2:]] == [
        "Sunday",
        "3.21869 km",
    ]


def test_a_real_model_multiplies_with_the_tool(host_csi):
    (answer,) = ask(host_csi, "Multiply 123 by 456.")
    assert "56088" in answer.replace(",", "")
