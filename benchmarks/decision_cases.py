"""A small model-labelled set for measuring how option order and length sway decisions."""

from dataclasses import dataclass
from typing import Any

from pharia_skill.csi.decisions import Choice, Question, Score, YesNo


@dataclass(frozen=True)
class Task:
    """`states` has the texts for each right answer, in the order of the question's options.

    `wordy` says the options of a choice again at length, with the same meaning.
    """

    question: Question
    states: list[list[str]]
    wordy: list[str] | None = None


def _choice(instructions: str, options: dict[str, tuple[str, list[str]]]) -> Task:
    question: Choice[Any] = Choice(instructions, list(options))
    wordy, states = zip(*options.values(), strict=True)
    return Task(question, list(states), list(wordy))


TASKS = [
    _choice(
        "Which team should handle this message?",
        {
            "billing": (
                "billing, invoices, refunds and other payment matters",
                [
                    "You charged my card twice this month.",
                    "Could you send me last year's invoices again?",
                    "Why did my monthly fee go up by five euros?",
                ],
            ),
            "shipping": (
                "the people who look after shipping and delivery",
                [
                    "My parcel has been stuck at the depot for a week.",
                    "The courier left the box at the wrong house.",
                    "When will my order arrive? The tracking number shows nothing.",
                ],
            ),
            "software": (
                "software, crashes, bugs and other technical matters",
                [
                    "The app crashes as soon as I open the settings.",
                    "Since the update I get error 500 on every page.",
                    "The export button does nothing in Firefox.",
                ],
            ),
        },
    ),
    _choice(
        "What is this headline about?",
        {
            "sports": (
                "something that happened in the world of sports",
                [
                    "Late penalty sends the home side into the cup final",
                    "Teenager breaks the national record over 400 metres",
                    "Top seed loses in straight sets on centre court",
                ],
            ),
            "politics": (
                "politics, elections and the work of governments",
                [
                    "Prime minister survives a vote of no confidence",
                    "Coalition talks collapse over the voting age",
                    "Opposition leads the polls a week before the ballot",
                ],
            ),
            "science": (
                "a piece of recent news from the field of science",
                [
                    "Telescope finds water vapour on a distant planet",
                    "Biologists map every neuron of a fruit fly",
                    "Physicists measure the mass of the neutrino anew",
                ],
            ),
            "business": (
                "business, companies and the markets they trade in",
                [
                    "Retailer's shares fall after a profit warning",
                    "Two airlines agree on a nine billion merger",
                    "Carmaker's quarterly revenue beats forecasts",
                ],
            ),
        },
    ),
    _choice(
        "What is the sentiment of this review?",
        {
            "positive": (
                "positive, as the customer was pleased with it",
                [
                    "Wonderful food and the friendliest staff in town.",
                    "This kettle has worked perfectly for three years.",
                    "I could not put the book down.",
                    "The room was spotless and we slept like babies.",
                ],
            ),
            "negative": (
                "all in all, and for the most part, negative",
                [
                    "Cold soup, a rude waiter and a huge bill.",
                    "The handle snapped on the second day.",
                    "I fell asleep twice and left before the end.",
                    "Never again. I want my money back.",
                ],
            ),
        },
    ),
    _choice(
        "What does the user want the assistant to help with?",
        {
            "weather": (
                "weather forecasts for today or the coming days",
                ["Will I need an umbrella tomorrow?", "How cold is it going to be tonight?"],
            ),
            "music": (
                "finding and playing some of the user's music",
                ["Put on some quiet jazz.", "Skip this song and play the next album."],
            ),
            "cooking": (
                "cooking a meal and finding a recipe for it",
                ["How long do I boil an egg?", "What can I make with leeks and potatoes?"],
            ),
            "travel": (
                "making plans and bookings for future travel",
                ["Book me a flight to Lisbon.", "Find a hotel near the station in Lyon."],
            ),
            "alarm": (
                "alarm clocks and timers that should be set",
                ["Wake me at half past six.", "Ring in twenty minutes so I get up from my nap."],
            ),
        },
    ),
    Task(
        Choice(
            "Who should see this patient?",
            {
                "dept_1": "teeth and gums",
                "dept_2": "eyes and vision",
                "dept_3": "skin and rashes",
            },
        ),
        [
            ["My molar aches when I chew.", "A filling fell out yesterday."],
            ["Street signs have become blurry.", "I see flashes of light and need new glasses."],
            ["My arms are red and itchy.", "A mole on my back has changed colour."],
        ],
    ),
    Task(
        YesNo("Is the customer angry?"),
        [
            [
                "Thanks a lot, that fixed it!",
                "Hello, what are your opening hours?",
                "No rush, whenever you have a moment.",
            ],
            [
                "This is outrageous. I have been waiting for three weeks!",
                "Stop ignoring me, you useless people.",
                "I am furious and I will call my lawyer.",
            ],
        ],
    ),
    Task(
        YesNo("Does the text mention an animal?"),
        [
            [
                "The meeting was moved to Thursday.",
                "She painted the kitchen yellow.",
                "Interest rates rose again.",
            ],
            [
                "A fox ran across the road.",
                "We feed the cat at seven.",
                "Two horses stood in the rain.",
            ],
        ],
    ),
    Task(
        Score("How satisfied is the guest?", ["unhappy", "neutral", "delighted"]),
        [
            ["A filthy room and no hot water.", "The worst night of my life."],
            ["It was an ordinary hotel, neither good nor bad.", "The room was okay, I suppose."],
            ["The best holiday we ever had!", "Superb view, lovely staff, we will be back."],
        ],
    ),
    Task(
        Score(
            "How urgent is this report?",
            ["It can wait for weeks", "It must be dealt with right now, as an emergency"],
        ),
        [
            ["There is a small typo in the footer.", "Some day, a dark theme would be nice."],
            ["The server room is on fire.", "All customer data is being deleted as I write."],
        ],
    ),
]
