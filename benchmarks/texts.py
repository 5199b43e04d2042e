"""The prompts of the workloads."""

import random

PASSAGE = (
    "The lighthouse at Skerry Point was built in 1874, after three ships were lost on the reef in a "
    "single winter. Its tower is made of granite that was cut on the mainland and carried over in flat "
    "barges, one block at a time. For almost a century a keeper lived there with his family, trimming "
    "the lamp every evening and writing the weather in a book. The children rowed to school when the "
    "sea was calm and stayed at home when it was not. In 1961 the lamp was changed to electric light, "
    "and ten years later the last keeper locked the door and left the island. The buildings stood "
    "empty for a long time, and storms took the roof off the boathouse. Then a group of people from "
    "the village raised enough money to mend them. Today the keeper's cottage is a small museum, where "
    "visitors can read the old weather books and climb the one hundred and twelve steps to the top. "
    "On a clear day they can see the mountains to the north and the fishing boats coming home. Seals "
    "lie on the rocks below, and in spring the cliffs are loud with nesting birds. The light still "
    "turns every night, although few ships need it now, and the people of the village say that they "
    "could not sleep without it. A ferry leaves the harbour twice a day from May to September, and the "
    "crossing takes about forty minutes. Tickets are sold at the post office, next to the bakery."
)
WORDS = sorted({word.strip(".,").lower() for word in PASSAGE.split()})

PERSON = "Maria Lopez is a 34-year-old nurse from Madrid. Her email is maria@example.com."
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "job": {"type": "string"},
        "city": {"type": "string"},
        "email": {"type": "string"},
    },
    "required": ["name", "age", "job", "city", "email"],
    "additionalProperties": False,
}


def words(count: int, *seed: object) -> str:
    return " ".join(random.Random(repr(seed)).choices(WORDS, k=count))


def turn(role: str, text: str) -> str:
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def ask(question: str, before: str = "") -> str:
    return before + turn("user", question) + "<|im_start|>assistant\n"
