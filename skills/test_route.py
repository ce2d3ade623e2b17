from pharia_skill.testing import ScriptedCsi
from skills.route import Team, Ticket, route


def test_a_crash_goes_to_the_software_team(host_csi):
    routing = route(host_csi, Ticket(text="The app crashes when I open the settings."))
    assert routing.team == Team.SOFTWARE


def test_a_close_call_is_left_to_a_person():
    close = {Team.BILLING: 0.5, Team.SHIPPING: 0.4, Team.SOFTWARE: 0.1}
    routing = route(ScriptedCsi({"team": close, "urgency": 1}), Ticket(text="It is wrong."))
    assert (routing.team, routing.urgency) == (None, 1)
