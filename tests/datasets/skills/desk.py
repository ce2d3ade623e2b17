"""A skill for the tests of `tune`. Its input says which calls it makes."""

from typing import Literal

from pydantic import BaseModel

from pharia_skill import Choice, Csi, Message, YesNo, skill

TEAMS = ["billing", "shipping", "software"]


class Ticket(BaseModel):
    text: str
    how: str = "decide"
    id: int = 0


class Route(BaseModel):
    team: Literal["billing", "shipping", "software"]


class Summary(BaseModel):
    topic: str
    note: str


class Routed(BaseModel):
    team: str | None = None
    topic: str | None = None
    sure: bool | None = None


@skill
def desk(csi: Csi, ticket: Ticket) -> Routed:
    which, said = Choice("Which team?", TEAMS), [Message.user(ticket.text)]
    if ticket.how == "acts":
        csi.store.set("seen", ticket.text)
    if ticket.how == "lone":
        return Routed(team=csi.decide("default", ticket.text, which).choice)
    if ticket.how == "words":
        teams = [csi.decide("default", word, {"team": which}) for word in ticket.text.split()]
        return Routed(team=teams[0].choice("team").choice)
    if ticket.how == "summary":
        return Routed(topic=csi.extract("default", said, Summary).topic)
    if ticket.how == "extract":
        found = csi.extract_detailed("default", said, Route)
        if found.sure is False:
            return Routed(team=csi.extract("large", said, Route).team, sure=False)
        return Routed(team=found.value.team, sure=found.sure)
    questions = {"team": which, "urgent": YesNo("Is it urgent?")}
    team = csi.decide("default", ticket.text, questions).choice("team")
    return Routed(team=team.choice, sure=team.sure)
