"""Routing without generated text: a probability for each team, and a way out when unsure."""

from enum import StrEnum

from pydantic import BaseModel, Field

from pharia_skill import Choice, Csi, Score, skill

SURE_ENOUGH = 0.6


class Team(StrEnum):
    BILLING = "billing"
    SHIPPING = "shipping"
    SOFTWARE = "software"


DUTIES = {
    Team.BILLING: "charges and invoices",
    Team.SHIPPING: "parcels and delivery",
    Team.SOFTWARE: "bugs and crashes",
}


class Ticket(BaseModel):
    text: str = Field(min_length=1, examples=["The app crashes when I open the settings."])


class Routing(BaseModel):
    team: Team | None = Field(description="Null if a person should choose.")
    probabilities: dict[Team, float]
    urgency: float = Field(description="From 0, it can wait, to 1, an emergency.")


@skill
def route(csi: Csi, input: Ticket) -> Routing:
    """Send a support ticket to a team."""
    decision = csi.decide(
        "default",
        input.text,
        {
            "team": Choice("Which team should handle this message?", DUTIES),
            "urgency": Score("How urgent is it?", ["It can wait", "It is an emergency"]),
        },
    )
    team = decision.choice("team")
    # Until the skill is tuned with a target, `sure` is None.
    sure = team.probabilities[team.choice] >= SURE_ENOUGH if team.sure is None else team.sure
    return Routing(
        team=team.choice if sure else None,
        probabilities=team.probabilities,
        urgency=decision.score("urgency").score,
    )
