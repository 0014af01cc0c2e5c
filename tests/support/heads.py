"""Tiny draft heads, as their makers save them, and what each should guess by transformers."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING

from forerun._backends.protocol import HeadRow
from support.drafters import ScriptedDrafter, use_drafter
from support.engine import loop_of, watch_steps
from support.families import FULL, SLIDING, family_model
from support.saved import edit_tensors
from support.tiny import edit_json, save_model

_TREE = [[], [40], [41], [40, 42], [41, 43], [40, 42, 44]]  # the guesses before each row


class Mtp(torch.nn.Module):
    """transformers has no prediction layer for Qwen3.5, so this is a model of one layer."""

    def __init__(self, model):
        super().__init__()
        config, width = copy.deepcopy(model.config), model.config.hidden_size
        config.num_hidden_layers, config.layer_types = 1, [FULL]
        self.body = MODEL_MAPPING[type(config)](config)
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.pre_fc_norm_embedding = copy.deepcopy(self.body.norm)
        self.pre_fc_norm_hidden = copy.deepcopy(self.body.norm)
        torch.manual_seed(1)
        with torch.no_grad():
            for name, parameter in self.named_parameters():
                parameter.normal_(std=0.05 if name == "fc.weight" else 0.3)
        self.models = [model]  # in a list, so that its weights are not these
        self.eval()

    def tensors(self):
        named = self.state_dict().items()
        return {f"mtp.{k.removeprefix('body.')}": t for k, t in named if "embed_tokens" not in k}

    @torch.no_grad()
    def logits(self, text, guesses):
        """After `text`, whose last token the model has not read, and then these guesses."""
        (model,) = self.models
        states = model.model(torch.tensor([text[:-1]])).last_hidden_state
        states = torch.cat([torch.zeros_like(states[:, :1]), states], 1)
        for count in range(len(guesses) + 1):
            tokens = model.model.embed_tokens(torch.tensor([text + guesses[:count]]))
            both = [self.pre_fc_norm_embedding(tokens), self.pre_fc_norm_hidden(states)]
            last = self.body(inputs_embeds=self.fc(torch.cat(both, -1)), use_cache=False)[0][:, -1:]
            states = torch.cat([states, last], 1)
        return model.lm_head(last)[0, 0].numpy()


def save_with_mtp(folder, name, **overrides):
    head = Mtp(model := family_model(name, **overrides))
    edit_tensors(save_model(folder, model), lambda tensors: tensors | head.tensors())
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    return head


class Assistant:
    def __init__(self, model, clusters=None):
        """`clusters` is how many there are, and how many are scored."""
        own, self.model = model.config, model
        kind = own.model_type.replace("_text", "_assistant")
        full = own.per_layer_config[own.num_hidden_layers - 1]
        text = {
            "model_type": own.model_type,
            **{key: getattr(own, key) for key in ("vocab_size", "sliding_window")},
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_attention_heads": 4,
            "num_hidden_layers": 3,
            "layer_types": [SLIDING, SLIDING, FULL],
            "head_dim": 16,
            "num_key_value_heads": 2,
            "global_head_dim": full.head_dim,
            "num_global_key_value_heads": full.num_key_value_heads,
            "attention_k_eq_v": own.attention_k_eq_v,
            "num_kv_shared_layers": 3,
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
        }
        count, used = clusters or (1, 1)
        config = transformers.AutoConfig.for_model(
            kind,
            text_config=text,
            backbone_hidden_size=own.hidden_size,
            use_ordered_embeddings=bool(clusters),
            num_centroids=count,
            centroid_intermediate_top_k=used,
        )
        torch.manual_seed(2)
        self.module = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager"
        ).eval()
        with torch.no_grad():
            for name, tensor in self.module.state_dict().items():
                if name.endswith("token_ordering"):
                    tensor.copy_(torch.randperm(own.vocab_size))
                elif tensor.dim() == 1:
                    tensor.uniform_(0.6, 1.4).mul_(0.3 if "q_norm" in name else 1)
                else:
                    tensor.normal_(std=0.03 if "pre_projection" in name else 0.2)

    @torch.no_grad()
    def logits(self, text, guesses):
        """As `Mtp.logits`."""
        body = self.model.model
        read = body(torch.tensor([text[:-1]]), return_shared_kv_states=True, use_cache=False)
        state, lent = read.last_hidden_state[:, -1:], dict(read.shared_kv_states)
        # As in llama.cpp, the window counts the unread token. In transformers it is longer.
        seen = self.model.config.sliding_window - 1
        lent[SLIDING] = tuple(part[:, :, -seen:] for part in lent[SLIDING])
        for token in [text[-1], *guesses]:
            both = torch.cat([body.embed_tokens(torch.tensor([[token]])), state], -1)
            position = torch.tensor([[len(text) - 1]])
            out = self.module(inputs_embeds=both, position_ids=position, shared_kv_states=lent)
            state = out.last_hidden_state
        return out.logits[0, 0].numpy()


def save_with_assistant(folder, name, clusters=None, **overrides):
    """The assistant goes beside the model, in FOLDER-assistant."""
    head = Assistant(model := family_model(name, **overrides), clusters)
    save_model(folder, model)
    save_model(folder.with_name(f"{folder.name}-assistant"), head.module)
    return head


def head_answers(model, prompts, tokens, extra=(), **sampling):
    """Decodes in one batch, with drafts that are partly right, and asks the head before each step.

    It is asked about a small tree, whatever it says. Returns, for each row: the text, the guesses
    before the row, and what the head gave.
    """
    settings = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True, **sampling}
    plain = model.generate_batch(prompts, speculate="off", **settings)
    texts = {len(p): p + result.tokens for p, result in zip(prompts, plain, strict=True)}
    backend, answers, by_sampler = loop_of(model)._backend, [], {}

    def ask(spans):
        for span in spans:
            if span.sample and len(span.tokens) == 1 and span.start in texts:
                by_sampler.setdefault(span.sample.sampler, texts[span.start])
        spans = [span for span in spans if span.sample and span.sample.sampler in by_sampler]
        for number, path in enumerate(_TREE if spans else ()):
            rows, own = [], [by_sampler[span.sample.sampler][: span.start + 1] for span in spans]
            for place, (span, text) in enumerate(zip(spans, own, strict=True)):
                parent = _TREE.index(path[:-1]) * len(spans) + place if number else -1
                previous, token = (text + path)[-2:]
                where = span.sample.sampler, span.tables, span.start
                rows.append(HeadRow(*where, token, previous, parent, list(extra)))
            answers.extend(zip(own, itertools.repeat(path), backend.guess(rows, 4)))

    watch_steps(model, before=ask)
    use_drafter(
        model, lambda _, __, prompt: ScriptedDrafter(texts[len(prompt.tokens)], 0.7, 3, True)
    )
    results = model.generate_batch(prompts, accumulate_tokens=1, **settings)
    assert [result.tokens for result in results] == [result.tokens for result in plain]
    return answers


def assert_guesses_as(reference, model, samples=12, tolerance=0.03):
    """Also past the end of a page, and of the sliding window."""
    prompts = [random.Random(n).choices(range(3, 259), k=n) for n in (3, 55)]
    answers = head_answers(model, prompts, 16)
    for text, path, guesses in random.Random(0).sample(answers, samples):
        logits = reference.logits(text, path)
        expected = logits - logits.max()
        got = np.log([chance / guesses[0][1] for _, chance in guesses])
        assert expected[[token for token, _ in guesses]] == pytest.approx(got, abs=tolerance)
        assert np.sort(expected)[::-1][: len(got)] == pytest.approx(got, abs=tolerance)
        assert len(guesses) == 4 or np.sort(expected)[-len(got) - 1] < -8
