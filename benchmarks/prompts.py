"""Prompts of three kinds, written for this benchmark by a model."""

_MINUTES = """\
The allotment committee met on 14 March in the village hall. Nine of the twelve members attended. \
The treasurer reported a balance of 2,340 pounds, of which 600 pounds is set aside for the new \
water tank. The waiting list has grown from 17 to 26 names since October. The committee agreed to \
split the four largest plots in half when their tenants leave. Bonfires will be allowed only on \
the first Saturday of each month, and only after four in the afternoon. The gate on Mill Lane will \
get a new lock on 2 April, and keys can be collected from the secretary. The summer show will take \
place on 19 July, with a new class for the heaviest pumpkin."""

_MANUAL = """\
Before the first use, rinse the boiler by running two full tanks of water through the machine. \
Descale the machine every three months, or every six weeks if your water is hard. To descale, \
dissolve one sachet in half a litre of warm water and pour the solution into the tank. Hold the \
steam button for five seconds until the orange light flashes. The cycle takes about twenty minutes \
and must not be interrupted. When the light turns green, rinse the tank, fill it with fresh water \
and press the steam button again. Never use vinegar, because it damages the seals. The drip tray \
and the milk jug may go in the dishwasher, but the filter holder must be washed by hand."""

_CODE = """\
def load_scores(path):
    rows = []
    with open(path) as handle:
        for line in handle:
            name, score = line.strip().split(",")
            rows.append((name, int(score)))
    return rows


def best_player(rows):
    best = None
    for name, score in rows:
        if best is None or score > best[1]:
            best = (name, score)
    return best


def average_score(rows):
    if not rows:
        return 0
    return sum(score for name, score in rows) / len(rows)"""

_CONFIG = """\
{
  "service": "photo-uploader",
  "port": 8080,
  "workers": 4,
  "storage": {"bucket": "holiday-photos", "region": "north", "retries": 3},
  "limits": {"max_file_megabytes": 25, "max_files_per_day": 500},
  "logging": {"level": "info", "file": "uploader.log", "keep_days": 14},
  "features": ["thumbnails", "deduplication", "face-blurring"]
}"""

_TYPOS = _MANUAL.replace("machine", "machne").replace("minutes", "minuts").replace("fresh", "frseh")

PROMPTS = {
    "open chat": [
        "What should I think about before adopting a dog?",
        "Write a short story about a baker who cannot smell.",
        "How do vaccines work? Explain it simply.",
        "Write a Python function that checks whether a word is a palindrome, and explain it.",
    ],
    "answers from a text": [
        f"{_MINUTES}\n\nList the decisions that the committee made.",
        f"{_MANUAL}\n\nHow do I descale the machine? Give the steps.",
        f"Summarise these minutes as bullet points.\n\n{_MINUTES}",
        f"{_MANUAL}\n\nWhat does the text say about cleaning and about what to avoid?",
    ],
    "edits": [
        f"Rename `rows` to `records` everywhere. Return the whole code.\n\n```python\n{_CODE}\n```",
        f"Add a docstring to each function. Return the whole code.\n\n```python\n{_CODE}\n```",
        f"Change the port to 9090 and return the whole file.\n\n```json\n{_CONFIG}\n```",
        f"Fix the spelling mistakes and return the full text, otherwise unchanged.\n\n{_TYPOS}",
    ],
}
