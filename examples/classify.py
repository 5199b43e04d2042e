"""Classify texts, with the model's confidence."""

import llamabind as lb

SHOTS = {
    "The train leaves at noon.": "English",
    "Le train part à midi.": "French",
    "Der Zug fährt um zwölf Uhr ab.": "German",
}
LABELS = [f" {language}" for language in SHOTS.values()]  # they follow a colon, hence the space
examples = "".join(f"Text: {text}\nLanguage: {language}\n\n" for text, language in SHOTS.items())

with lb.Engine("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0") as llm:
    for text in ["Je ne sais pas où est la gare.", "Ich weiß nicht, wo der Bahnhof ist."]:
        prompt = f"{examples}Text: {text}\nLanguage:"
        result = llm.generate(prompt, choices=LABELS, temperature=0).result()
        assert result.choice_probs
        print(f"{text}{result.text} ({result.choice_probs[result.text]:.0%})")
