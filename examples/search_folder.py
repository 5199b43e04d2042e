"""Answer a question from a folder of text files. Usage: python search_folder.py FOLDER QUESTION"""

import sys
import textwrap
from pathlib import Path

import llamabind as lb

folder, question = Path(sys.argv[1]), sys.argv[2]
passages = [
    (path, passage)
    for path in sorted([*folder.rglob("*.txt"), *folder.rglob("*.md")])
    for passage in textwrap.wrap(path.read_text("utf-8-sig", errors="replace"), 800)
]
if not passages:
    sys.exit(f"{folder} has no .txt or .md files.")

with lb.Embedder("sentence-transformers/all-MiniLM-L6-v2") as embedder:
    vectors = embedder.embed([text for _, text in passages], truncate=True)
    similarity = vectors @ embedder.embed(question)[0]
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
