"""A drafter that knows the answer, and is as right as it is told to be; and made-up costs."""

import random

from forerun._backends.protocol import Draft
from forerun._speculate.costs import PassCosts
from forerun._speculate.protocol import Proposal
from support.engine import loop_of


class ScriptedDrafter:
    def __init__(self, whole_text, right, depth, tree):
        """Each guess is right with chance `right`. A tree adds wrong siblings with children."""
        self._whole, self._right, self._depth, self._tree = whole_text, right, depth, tree
        self._random = random.Random(len(whole_text))

    def propose(self, tokens, budget):
        future = (self._whole[len(tokens) :] + [7] * self._depth)[: min(self._depth, budget.depth)]
        draft, parent, decoy = Draft([], []), -1, None
        for token in future:
            if self._tree:
                if decoy is not None:
                    draft.tokens.append(token)
                    draft.parents.append(decoy)
                decoy = len(draft.tokens)
                draft.tokens.append((token + 2) % 259)
                draft.parents.append(parent)
            draft.tokens.append(token if self._random.random() < self._right else (token + 1) % 259)
            draft.parents.append(parent)
            parent = len(draft.tokens) - 1
        return Proposal(draft, 0.0)

    def observe(self, outcome):
        pass

    def close(self):
        pass


def use_drafter(model, make):
    """`make` takes the place of Speculator.drafter."""
    loop_of(model)._speculator.drafter = make


def measured(cost, sizes=(1, 2, 3, 4, 8, 16, 32)):
    """The costs learnt on a machine that is noisy, stalls now and then, and slows as it goes."""
    costs, rng = PassCosts(), random.Random(0)
    for number in range(1500):
        rows = rng.choice(sizes)
        noise = rng.uniform(0.95, 1.05) * (1 + number / 500) * (5 if rng.random() < 0.03 else 1)
        costs.record(rows, 0.01 * cost(rows) * noise)
    return costs


def cpu(rows):
    return max(1 + 0.02 * rows, 0.33 * rows) / 1.02


def ancestors(draft, row):
    return [*ancestors(draft, draft.parents[row]), draft.tokens[row]] if row >= 0 else []
