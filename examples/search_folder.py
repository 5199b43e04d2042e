"""Answer a question from a folder of text files. Usage: python search_folder.py FOLDER QUESTION"""

import sys
from pathlib import Path

import llamabind as lb

# This embedder needs no prefixes. E5 needs "query: " and "passage: ". Some models allow fewer dimensions.
QUERY, PASSAGE, DIMENSIONS = "", "", None

folder, question = Path(sys.argv[1]), sys.argv[2]
files = sorted([*folder.rglob("*.txt"), *folder.rglob("*.md")])

with lb.Embedder("sentence-transformers/all-MiniLM-L6-v2") as embedder:
    passages = [
        (path, passage)
        for path in files
        for passage in embedder.split(path.read_text("utf-8-sig", errors="replace"), overlap=32)
    ]
    if not passages:
        sys.exit(f"{folder} has no text in .txt or .md files.")
    vectors = embedder.embed([text for _, text in passages], prompt=PASSAGE, dimensions=DIMENSIONS)
    similarity = vectors @ embedder.embed(question, prompt=QUERY, dimensions=DIMENSIONS)[0]
candidates = [passages[i] for i in similarity.argsort()[::-1][:20]]

with lb.Reranker("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
    path, best = candidates[
        reranker.score(question, [text for _, text in candidates], truncate=True).argmax()
    ]

with lb.Engine("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0") as llm:
    print(
        llm.chat(f"{best}\n\nFrom that text: {question}", temperature=0, max_tokens=80)
        .result()
        .text
    )
print(f"Source: {path}")
