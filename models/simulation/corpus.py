"""A small invented web: ambiguous queries, what people want from them, and the engine's results."""

from dataclasses import dataclass
from typing import Final


@dataclass(frozen=True)
class Document:
    goal: str
    """The goal that it serves; "" if nobody wants it."""
    url: str
    title: str
    snippet: str

    def as_result(self) -> dict[str, str]:
        return {"url": self.url, "title": self.title, "snippet": self.snippet}


@dataclass(frozen=True)
class LabelledQuery:
    """A query whose results are each labelled with the goal that they serve."""

    query: str
    mix: dict[str, float]
    """The share of users who have each goal."""
    documents: tuple[Document, ...]


def _parse(query: str, mix: dict[str, float], table: str) -> LabelledQuery:
    lines = table.strip().splitlines()
    rows = [[cell.strip() for cell in f"{a}|{b}".split("|")] for a, b in zip(lines[::2], lines[1::2], strict=True)]
    documents = (Document(goal.strip("-"), f"https://{url}", title, snippet) for goal, url, title, snippet in rows)
    return LabelledQuery(query, mix, tuple(documents))


_THE_SUN: Final = """
newspaper | dailysun.example/ | The Sun newspaper: UK news, sport and celebrity gossip
    Today's front page of the tabloid newspaper, with breaking news, football and showbiz.
star | skyguide.example/sun | The Sun: the star at the centre of our solar system
    A yellow dwarf star of hot plasma that holds the planets of the solar system in orbit.
star | spacefacts.example/sun | Sun facts: size, age and temperature of our star
    The core of the star fuses hydrogen into helium and lights the whole solar system.
newspaper | dailysun.example/football | Football news and transfers - The Sun newspaper
    Match reports, transfer gossip and league tables from the tabloid's sport desk.
- | sunnydeals.example/holidays | Holidays in the sun from 199 pounds
    Last-minute beach breaks with flights and transfers in the price.
star | observatory.example/flares | Solar flares and sunspots on the Sun today
    Telescope images of our nearest star, with a forecast of the solar wind.
newspaper | presswatch.example/the-sun | The Sun (tabloid newspaper): history and circulation
    How a daily newspaper grew on headlines, sport and celebrity news.
star | classroom.example/solar-system | How the Sun powers the solar system
    A lesson on nuclear fusion, sunlight and the life of a star.
newspaper | paperstand.example/sun | Subscribe to The Sun newspaper
    Get the daily tabloid delivered, or read the news on your phone.
star | skyguide.example/eclipse | Watching the Sun safely in a solar eclipse
    Filters and telescopes for seeing the corona of our star.
"""

_JAGUAR: Final = """
car | motorhall.example/jaguar | Jaguar luxury cars: saloons, SUVs and sports cars
    Compare models and prices, and book a test drive at a dealer.
animal | wildatlas.example/jaguar | Jaguar: the big cat of the Americas
    This spotted big cat hunts in the rainforest and has the strongest bite of any cat.
car | roadtest.example/jaguar-coupe | Jaguar sports car review
    We drive the luxury coupe: engine, handling, fuel use and price.
guitar | fretshop.example/jaguar | Jaguar electric guitar in sunburst
    A short-scale electric guitar with two single-coil pickups and a tremolo.
animal | rainforest.example/jaguars | Saving the jaguar's rainforest habitat
    Conservation corridors let the big cat roam and find prey across the Amazon.
car | usedmotors.example/jaguar | Used Jaguar cars for sale
    Approved luxury cars with a dealer warranty and low mileage.
animal | citypark-zoo.example/jaguar | Meet our jaguar cubs
    The zoo's youngest big cats: their diet, habitat and how to tell them from leopards.
guitar | tonelab.example/jaguar | Setting up a Jaguar electric guitar
    Strings, bridge and pickups for the classic surf guitar tone.
car | classicgarage.example/e-type | Restoring a classic Jaguar sports car
    Engine rebuilds and spare parts for vintage luxury cars.
- | wordplay.example/jaguar | Jaguar: crossword clues and anagrams
    Six letters, with every clue that we have on file.
animal | wildatlas.example/jaguar-diet | What do jaguars eat?
    The big cat's prey runs from deer to caimans in the rainforest rivers.
guitar | gearnotes.example/offsets | Jaguar or Jazzmaster: which electric guitar?
    Scale length, pickups and switches of two offset guitars compared.
"""

_JAVA: Final = """
language | devkit.example/java | Download Java: the programming language and JDK
    The compiler, virtual machine and class libraries for developers.
language | learncode.example/java | Java programming tutorial for beginners
    Learn the programming language: classes, objects and methods, with code to run.
island | islandhopper.example/java | Java island travel guide, Indonesia
    Volcanoes, temples and trains on Indonesia's busiest island.
coffee | roastery.example/java | Java coffee beans, freshly roasted
    Earthy arabica coffee beans, ground to order for espresso or filter.
language | apidocs.example/java | Java language reference and API
    Documentation of every class in the standard library of the programming language.
island | worldatlas.example/java | Map of Java, an island of Indonesia
    Jakarta, Surabaya and the volcanoes that run the length of the island.
language | askdev.example/java | Java programming questions and answers
    Developers help with code, compiler errors and the virtual machine.
coffee | brewguide.example/java | How to brew Java coffee
    Grind, water and timing for a full-bodied cup from dark roasted coffee beans.
island | trekking.example/bromo | Hiking the volcanoes of Java island
    Sunrise tours to Bromo and Ijen, with travel tips for Indonesia.
coffee | beanhistory.example/java | Why coffee is called java
    How plantation coffee beans gave the drink its nickname.
"""

_PYTHON: Final = """
language | learncode.example/python | Python programming tutorial
    Start coding with lists, functions and modules in a readable programming language.
language | devkit.example/python | Download the Python programming language
    Installers for the interpreter, with release notes for developers.
snake | wildatlas.example/python | Python: the giant constrictor snake
    These snakes of Africa and Asia squeeze their prey and swallow it whole.
language | apidocs.example/python | Python standard library reference
    Modules, functions and code samples for the programming language.
snake | reptilecare.example/ball-python | Ball python care: keeping a pet snake
    Tank size, heat and feeding for a gentle reptile.
language | askdev.example/python | Python programming questions
    Developers answer questions about code, packages and the interpreter.
snake | citypark-zoo.example/python | Reticulated python, the longest snake
    Visit the reptile house to see a constrictor snake of seven metres.
- | shoeoutlet.example/python | Python print boots, half price
    Ankle boots and bags while stocks last.
"""

_MERCURY: Final = """
planet | skyguide.example/mercury | Mercury, the smallest planet
    A cratered planet whose orbit takes only 88 days.
element | chemtable.example/hg | Mercury (Hg): the liquid metal element
    Atomic number 80, and the only metal that is liquid at room temperature.
planet | spacefacts.example/mercury | Planet Mercury facts
    Spacecraft have mapped the craters and polar ice of the innermost planet.
element | healthdesk.example/mercury | Mercury poisoning: a toxic metal in fish
    Symptoms of exposure to the liquid metal, and how much tuna is safe.
planet | observatory.example/transit | When to see the planet Mercury
    Its tight orbit keeps the planet low in the twilight; bring a telescope.
element | safehome.example/spill | Cleaning up liquid mercury from a thermometer
    The liquid metal gives off toxic vapour, so never vacuum a spill.
planet | classroom.example/mercury | Why a day on planet Mercury outlasts its year
    A lesson on orbit and spin, with spacecraft images.
element | chemtable.example/amalgam | Mercury amalgams and compounds
    How the element dissolves gold, and why its salts are toxic.
"""

DEMO_QUERIES: Final = (
    _parse("the sun", {"star": 0.6, "newspaper": 0.4}, _THE_SUN),
    _parse("jaguar", {"car": 0.5, "animal": 0.35, "guitar": 0.15}, _JAGUAR),
    _parse("java", {"language": 0.6, "island": 0.25, "coffee": 0.15}, _JAVA),
    _parse("python", {"language": 0.75, "snake": 0.25}, _PYTHON),
    _parse("mercury", {"planet": 0.55, "element": 0.45}, _MERCURY),
)
