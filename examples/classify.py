"""Classify texts, with the model's confidence."""

import llamabind as lb

SHOTS = "Review: A wonderful film.\nSentiment: positive\n\nReview: Dull and far too long.\nSentiment: negative\n\n"

with lb.Engine("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0") as llm:
    for review in ["I loved every minute.", "A terrible waste of money."]:
        prompt = f"{SHOTS}Review: {review}\nSentiment:"
        result = llm.generate(prompt, choices=[" positive", " negative"], temperature=0).result()
        assert result.choice_probs
        print(f"{review}{result.text} ({result.choice_probs[result.text]:.0%})")
