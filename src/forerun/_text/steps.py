"""A tokenizer's normalizers and pre-tokenizers, as tokenizer.json describes them."""

import json
from typing import Any

Step = dict[str, Any]


def flat_steps(component: Any) -> list[Step]:
    """The steps of a tokenizer's `normalizer` or `pre_tokenizer`, in order and without nesting."""

    def flat(step: Step) -> list[Step]:
        if step["type"] != "Sequence":
            return [step]
        inner = step.get("normalizers") or step.get("pretokenizers") or []
        return [each for part in inner for each in flat(part)]

    return [] if component is None else flat(json.loads(component.__getstate__()))
