"""Answer questions from a folder of .txt and .md files, with one server and OpenAI's client.

An embedding model finds likely passages, a reranker picks the best, and a chat model answers.

Usage: python examples/ask_documents.py FOLDER QUESTION... [--model MODEL]
"""

import argparse
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
from openai import OpenAI

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def passages_in(folder):
    """Each paragraph with its file's name. Long ones are split, to fit the embedding model."""
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in (".txt", ".md") and path.is_file():
            for paragraph in re.split(r"\n\s*\n", path.read_text("utf-8-sig", "replace")):
                for text in textwrap.wrap(paragraph, 600):
                    yield path.relative_to(folder).as_posix(), text


def embed(client, texts):
    rows = []
    for at in range(0, len(texts), 512):
        answer = client.embeddings.create(
            model=EMBEDDER, input=texts[at : at + 512], extra_body={"truncate": True}
        )
        rows += [item.embedding for item in answer.data]
    return np.array(rows)


def ask(client, model, question, passages, vectors):
    similarities = vectors @ embed(client, [question])[0]
    likely = [passages[index] for index in np.argsort(-similarities)[:20]]

    # OpenAI has no route for reranking, so its client has no method for this one.
    body = {"model": RERANKER, "query": question, "documents": [text for _, text in likely]}
    ranked = client.post("/rerank", body=body | {"top_n": 3, "truncate": True}, cast_to=object)
    best = [likely[result["index"]] for result in ranked["results"]]

    notes = "\n\n".join(text for _, text in best)
    chat = [{"role": "user", "content": f"{notes}\n\nAnswer from the text above. {question}"}]
    answer = client.chat.completions.create(
        model=model, messages=chat, temperature=0, max_tokens=100
    )
    print(answer.choices[0].message.content)
    print("Sources:", ", ".join(dict.fromkeys(name for name, _ in best)))


def wait_for_url(server):
    for line in server.stderr:
        print(line, end="", file=sys.stderr)
        if ready := re.search(r"http://127\.0\.0\.1:\d+$", line):
            return ready[0]
    sys.exit(server.wait())


parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("folder", type=Path)
parser.add_argument("questions", nargs="+")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
arguments = parser.parse_args()
passages = list(passages_in(arguments.folder))
if not passages:
    sys.exit(f"{arguments.folder} has no text in .txt or .md files")

command = [sys.executable, "-m", "forerun", "serve", "--port", "0"]  # any free port
command += ["-m", arguments.model, "-m", EMBEDDER, "-m", RERANKER]

with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        key = os.environ.get("FORERUN_API_KEY") or "unused"
        with OpenAI(base_url=f"{wait_for_url(server)}/v1", api_key=key) as client:
            model = client.models.list().data[0].id  # the default for chats
            vectors = embed(client, [text for _, text in passages])
            for question in arguments.questions:
                ask(client, model, question, passages, vectors)
    finally:
        server.terminate()
        sys.stderr.write(server.stderr.read())  # a line for each request, and any notes
