"""Inputs that the encoders' tests share with tests/reference/generate.py."""

import numpy as np

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ENCODERS = [MULTILINGUAL, SENTIMENT, "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
CLASSIFIERS = [SENTIMENT, "cross-encoder/ms-marco-MiniLM-L6-v2"]
SCRIPTS = [
    "The ferry doesn't leave at 6:45, and Zoë's café is shut.",
    "Паром уходит в шесть.",
    "Το πλοίο φεύγει στις έξι. ΟΔΟΣ",
    "تغادر العبّارة في السادسة.",
    "המעבורת יוצאת בשש.",
    "नौका छह बजे निकलती है।",
    "เรือออกตอนหกโมง",
    "渡轮六点出发。",
    "フェリーは６時に出ます。",
    "배는 여섯 시에 떠납니다.",
    "ბორანი ექვსზე გადის.",
    "Ship 🚢 crew 👩‍👩‍👧 flag 🇳🇴 ❤️",
    "  two  spaces\tand\u00a0odd\u2003ones\u3000\u200bhere\r\n\n end ",
]
# 303 and 501 tokens for MiniLM, which is over its max_seq_length and within its positions.
LONG = [
    "The ferry leaves at six. " * 30 + "Dogs bark at the moon in winter. " * 15 + "Yes",
    "Fish swim in the sea. " * 45 + "Bread needs flour and salt. " * 38 + "No",
]
IN_AN_OLD_INDEX = [SCRIPTS[0], SCRIPTS[7], LONG[0]]
TO_CLASSIFY = [
    "I love it",
    "It is a film.",
    "Not bad, not good.",
    ("How many live in Oslo?", "Oslo has many people."),
    ("Is it a town?", "It is a place."),
    "so so " * 400,
    ("a town " * 200, "the river " * 300),
]


def projected(vector):
    """Random directions keep the angles between vectors, in fewer numbers."""
    directions = np.random.RandomState(0).normal(size=(48, len(vector)))
    return directions @ vector / np.linalg.norm(directions @ vector)
