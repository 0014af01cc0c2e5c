"""Decoding reads the cache in place, and prefill takes causal kernels in a few shapes."""

import random

import numpy as np
import pytest
import torch
from support.engine import loop_of
from support.families import family_model
from support.heads import save_with_assistant, save_with_mtp
from support.oracle import reference_logits
from support.tiny import random_model, save_model
from support.torch_devices import DEVICES, GPUS, load_torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from forerun._backends.protocol import Draft, Logits, Sample, Span
from forerun._backends.torch import layout
from forerun._engine.jobs import sampling_for
from forerun._settings.generation import GenerationSettings

TEXT = random.Random(0).choices(range(3, 259), k=1100)
TREE = Draft([7, 8, 9, 10], [-1, -1, 0, 0])
TOLERANCE = 2e-3
LOWER_RIGHT = ["replayed", GPUS[0]]  # "replayed" takes CUDA's way


def backend_of(model):
    return loop_of(model)._backend


def run(model, *spans):
    backend = backend_of(model)
    return backend.read([backend.submit(list(spans))])[0]


def greedy(model, draft=None):
    sampling = sampling_for(GenerationSettings(temperature=0), 0, 0, 259)
    return Sample(backend_of(model).new_sampler(sampling, []), draft, top_logprobs=0)


def storage_of(model):
    parts = (part for cache in backend_of(model)._caches for part in vars(cache).values())
    return [part for part in parts if isinstance(part, torch.Tensor)]


def scattered(model, count):
    """Tables of `count` pages in no order, in a cache that is full of NaN."""
    with torch.inference_mode():
        for part in storage_of(model):
            part[:, 1:] = torch.nan
    groups = backend_of(model).capabilities.cache.groups
    return [random.Random(n).sample(range(group.pages), count) for n, group in enumerate(groups)]


class CacheReaders(TorchDispatchMode):
    """The operations that make a new tensor from the cache's memory."""

    def __init__(self, model):
        super().__init__()
        self.places = {part.untyped_storage().data_ptr() for part in storage_of(model)}
        self.names = set()

    def in_cache(self, tree):
        tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
        return any(tensor.untyped_storage().data_ptr() in self.places for tensor in tensors)

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        if self.in_cache((arguments, keywords)) and not self.in_cache(result):
            self.names.add(
                operation.overloadpacket.__name__.strip("_").removesuffix("_forward_only")
            )
        return result


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name",
    ["qwen3", "gemma2", "gpt_oss", "gemma4-e2b", "qwen4_exp"],
    ids=["plain", "caps", "sinks", "borrowed keys", "indexer"],
)
def test_a_batch_with_a_tree_decodes_from_scattered_and_shared_pages(tmp_path, name, device):
    reference = family_model(name)
    texts = [TEXT[:150], TEXT[:64] + TEXT[200:230]]
    expected = [reference_logits(reference, text)[-1] for text in texts]
    with load_torch(save_model(tmp_path, reference), device) as model:
        pages = scattered(model, 7)
        tables = [[own[:5] for own in pages], [own[:2] + own[5:] for own in pages]]
        states = [{"state": n} if name == "qwen4_exp" else {} for n in range(2)]
        for table, text, state in zip(tables, texts, states, strict=True):
            run(model, Span(table, 0, text[:-1], **state))
        wants = [greedy(model, TREE), greedy(model)]
        spans = [
            Span(table, len(text) - 1, text[-1:], want, **state)
            for table, text, want, state in zip(tables, texts, wants, states, strict=True)
        ]
        with CacheReaders(model) as readers:
            outcomes = run(model, *spans)
    assert readers.names == {"embedding_bag"}
    for outcome, logits in zip(outcomes, expected, strict=True):
        assert outcome.tokens[0] == logits.argmax()
        best = logits.max() - np.logaddexp.reduce(logits)
        assert outcome.logprobs[0][0] == pytest.approx(best, abs=TOLERANCE)


@pytest.mark.parametrize("device", DEVICES)
def test_rows_times_keys_bound_a_pass_in_place(tiny_folder, tiny_reference, monkeypatch, device):
    """A batch is split, and a draft that is too wide copies the keys once for all its rows."""
    monkeypatch.setattr(layout, "MOST_PAIRS", 512)
    expected = reference_logits(tiny_reference, TEXT[:201])[-1].argmax()
    with load_torch(tiny_folder, device) as model:
        tables = scattered(model, 7)
        run(model, Span(tables, 0, TEXT[:200]))
        drafts = None, None, None, Draft([7, int(expected), 9], [-1, -1, 1])
        spans = [Span(tables, 200, TEXT[200:201], greedy(model, draft)) for draft in drafts]
        passes = layout.plan_passes(spans, device != "cpu", 128)
        assert [(shape.lines, shape.prefill) for shape, _ in passes] == [(2, 0), (1, 0), (1, 1)]
        outcomes = run(model, *spans)
    assert [outcome.tokens[0] for outcome in outcomes] == [expected] * 4
    assert (
        outcomes[3].tokens[1]
        == reference_logits(tiny_reference, [*TEXT[:201], expected])[-1].argmax()
    )


@pytest.mark.parametrize(
    ("save", "name"), [(save_with_mtp, "qwen3_5"), (save_with_assistant, "gemma4-12b")]
)
def test_so_does_a_draft_head(tmp_path, monkeypatch, save, name):
    save(tmp_path / name, name)
    with load_torch(tmp_path / name) as model:
        readers, guess = CacheReaders(model), backend_of(model).guess

        def watched(*arguments):
            with readers:
                return guess(*arguments)

        monkeypatch.setattr(type(backend_of(model)), "guess", staticmethod(watched))
        model.generate(TEXT[:70], max_tokens=6, ignore_eos=True, speculate="head")
    assert readers.names == {"embedding_bag"}


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    """A token's keys and values take 4 KiB, as they do in a real model's layer."""
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 128}
    model = random_model(num_hidden_layers=1, max_position_embeddings=4096, **sizes)
    return save_model(tmp_path_factory.mktemp("wide"), model)


def allocated_by_a_step(model, context):
    """The profiler also sees what a kernel allocates inside itself, and compiled code."""
    tables = scattered(model, context // 32 + 1)
    run(model, Span(tables, 0, TEXT[:context]))
    span = Span(tables, context, [9], greedy(model))
    with torch.profiler.profile(profile_memory=True) as profile:
        run(model, span)
    events = profile.profiler.kineto_results.events()
    return sum(max(0, event.nbytes()) for event in events if event.name() == "[memory]")


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_step_allocates_far_less_than_the_context_and_nothing_for_the_rest(wide_folder, compiled):
    with load_torch(wide_folder, compile=compiled, cache_bytes=64 << 20) as model:
        short, long = (allocated_by_a_step(model, context) for context in (255, 1023))
    assert 0 < long - short < (1023 - 255) * 4096 / 3
    assert short < 1 << 20


class AttentionCalls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.masks, self.shapes, self.rows = [], set(), set()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if function.__name__ == "scaled_dot_product_attention":
            queries, keys, _, mask = arguments
            variant = getattr(mask, "variant", None)
            kind = variant.name if variant else "mask" if mask is not None else "none"
            self.masks.append("causal" if keywords.get("is_causal") else kind)
            self.shapes.add((queries.shape, keys.shape))
        elif function.__name__ == "silu":
            self.rows.add(arguments[0].shape[:2])
        return function(*arguments, **keywords)


@pytest.mark.parametrize("device", DEVICES)
def test_a_prompts_first_chunk_has_no_mask(tiny_folder, tiny_reference, device):
    with load_torch(tiny_folder, device) as model, AttentionCalls() as calls:
        (outcome,) = run(model, Span(scattered(model, 3), 0, TEXT[:70], Logits(5)))
    assert calls.masks == ["causal"] * 2
    expected = reference_logits(tiny_reference, TEXT[:70])[-5:]
    np.testing.assert_allclose(outcome.logits, expected, atol=TOLERANCE)


@pytest.mark.parametrize("device", LOWER_RIGHT)
def test_nor_has_any_later_one_in_lines_that_start_anywhere(tiny_folder, tiny_reference, device):
    starts, ends = [0, 131, 131, 256, 300], [40, 171, 160, 300, 333]
    expected = reference_logits(tiny_reference, TEXT[:334])
    with load_torch(tiny_folder, device, cache_bytes=4 << 20) as model:
        (pages,) = scattered(model, 55)
        tables = [[pages[n::5]] for n in range(5)]
        lines = list(zip(tables, starts, ends, strict=True))
        with AttentionCalls() as calls:
            run(model, *(Span(table, 0, TEXT[:start]) for table, start, _ in lines[1:]))
            run(model, *(Span(table, start, TEXT[start:end]) for table, start, end in lines))
        assert set(calls.masks) == {"causal", "LOWER_RIGHT"}
        for table, _, end in lines:
            (outcome,) = run(model, Span(table, end, [TEXT[end]], Logits(1)))
            np.testing.assert_allclose(outcome.logits[0], expected[end], atol=TOLERANCE)


@pytest.mark.parametrize("device", LOWER_RIGHT)
def test_a_window_needs_a_mask_only_once_it_hides_something(tmp_path, device):
    reference = random_model(model_type="mistral", sliding_window=50)
    expected = reference_logits(reference, TEXT[:54])
    with load_torch(save_model(tmp_path, reference), device) as model:
        tables = scattered(model, 2)
        for start, end, kind in (0, 9, "causal"), (9, 50, "causal"), (47, 51, "mask"):
            with AttentionCalls() as calls:
                (outcome,) = run(model, Span(tables, start, TEXT[start:end], Logits(3)))
            assert set(calls.masks) == {kind}
            np.testing.assert_allclose(outcome.logits, expected[end - 3 : end], atol=TOLERANCE)


@pytest.mark.parametrize("device", LOWER_RIGHT)
def test_prompts_of_any_length_and_cached_prefix_have_few_shapes(tiny_folder, device):
    chance = random.Random(1)
    with load_torch(tiny_folder, device) as model:
        tables = scattered(model, 16)
        run(model, Span(tables, 0, TEXT[:512]))
        with AttentionCalls() as calls:
            for length in range(3, 257, 3):
                start = chance.randrange(256)
                run(model, Span(tables, start, TEXT[start : start + length], greedy(model)))
    assert {rows for _, rows in calls.rows} == {1, 16, 32, 64, 128, 256}  # 1 in the last layer
    assert 0 < len(calls.shapes) <= 6
