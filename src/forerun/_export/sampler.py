"""The tensor sampler for one sequence, with its penalty counts as a program's state."""

import torch
from torch import Tensor
from torch.export import Dim

from forerun._backends.exported.program import SamplerInputs
from forerun._backends.sampling import SETTINGS
from forerun._backends.torch.sampler import TensorChooser


class CountingSampler(TensorChooser):
    """Counts the tokens in its `history` input, rather than the tokens that it runs or samples.

    A sample after a wrong guess must not count, and a cached prompt must, though it is never run.
    """

    def step(
        self,
        logits: Tensor,
        counts: Tensor,
        prompted: Tensor,
        inputs: dict[str, Tensor],
        draft: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns a token for each row of logits, and the updated `counts` and `prompted`.

        Those two are float32 (vocab_size,): how often a token is in the output, and in the prompt.
        """
        history, reset = inputs["history"], inputs["reset"]
        places, real = history.clamp(min=0), (history >= 0).float()
        of_prompt = real * inputs["is_prompt"].float()
        counts = torch.where(reset, 0.0, counts).scatter_add(0, places, real - of_prompt)
        prompted = torch.where(reset, 0.0, prompted).scatter_add(0, places, of_prompt)
        tokens = self.choose(
            logits[None],
            counts[None],
            prompted[None] > 0,
            inputs["logit_bias"][None],
            inputs["settings"][None],
            inputs["noise_keys"][None],
            inputs["token_mask"][None],
            draft and (draft[0][None], draft[1][None]),
        )
        return tokens[0], counts, prompted


def example_inputs(
    vocab_size: int, context: int, outputs: int, varying: Dim | None
) -> dict[str, tuple[Tensor, dict[int, Dim]]]:
    """For each input, in order: an example to trace with, and its dynamic dimensions."""
    history = {0: Dim("history", min=1, max=max(context, 3))}
    rows = {} if varying is None else {0: varying}
    examples = {
        "settings": (torch.ones(len(SETTINGS)), {}),
        "logit_bias": (torch.zeros(vocab_size), {}),
        "noise_keys": (torch.zeros(outputs, 2, dtype=torch.int64), rows),
        "token_mask": (torch.ones(outputs, -(-vocab_size // 32), dtype=torch.int32), rows),
        "reset": (torch.ones(1, dtype=torch.bool), {}),
        "history": (torch.zeros(2, dtype=torch.int64), history),
        "is_prompt": (torch.ones(2, dtype=torch.bool), history),
    }
    return {name: examples[name] for name in SamplerInputs._fields}
