from pharia_skill.testing import ScriptedCsi
from skills.route import Team, Ticket, route


def test_a_double_charge_goes_to_billing(host_csi):
    routing = route(host_csi, Ticket(text="You charged my card twice this month."))
    assert routing.team == Team.BILLING


def test_a_close_call_is_left_to_a_person():
    close = {Team.BILLING: 0.5, Team.SHIPPING: 0.4, Team.SOFTWARE: 0.1}
    routing = route(ScriptedCsi({"team": close, "urgency": 1}), Ticket(text="It is wrong."))
    assert (routing.team, routing.urgency) == (None, 1)
