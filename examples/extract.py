"""Extract fields into a Pydantic model."""

from pydantic import BaseModel, Field

import llamabind as lb


class Person(BaseModel):
    name: str = Field(max_length=40)
    age: int = Field(ge=0, le=120)
    city: str = Field(max_length=40)


with lb.Engine("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0") as llm:
    # The schema constrains the answer, but the model does not see it, so the prompt names the fields.
    question = "Give the name, age and city as JSON: Maria Lopez is 34 and lives in Madrid."
    print(repr(llm.chat(question, schema=Person, temperature=0).result().parsed))
