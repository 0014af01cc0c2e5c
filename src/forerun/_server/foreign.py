"""The fields that llama.cpp, vLLM, Ollama and the hosted APIs have for generating, and we lack.

They count only where a schema does not declare a field of that name.
"""

from typing import NamedTuple

from forerun._settings.generation import Settings
from forerun._settings.options import Options


class Lacking(NamedTuple):
    """A field that would change the answer, unless it is empty or has a neutral value."""

    neutral: tuple[object, ...] = ()
    remedy: str = "leave it out"


def _all(names: str, *neutral: object, remedy: str = "leave it out") -> dict[str, Lacking]:
    return dict.fromkeys(names.split(), Lacking(neutral, remedy))


_ELSEWHERE = "/openapi.json lists this route's fields"

LACKING = {
    **dict.fromkeys(Settings.__annotations__, Lacking(remedy=_ELSEWHERE)),
    **dict.fromkeys(Options.__annotations__, Lacking(remedy="it is set when the server starts")),
    # What another route or protocol takes.
    **_all("prompt messages input system instructions functions images", remedy=_ELSEWHERE),
    **_all("response_format format text options stop_sequences", remedy=_ELSEWHERE),
    **_all("input_prefix input_suffix previous_response_id conversation", remedy=_ELSEWHERE),
    **_all("reasoning thinking think enable_thinking", remedy=_ELSEWHERE),
    **_all("reasoning_budget_tokens thinking_token_budget", -1, remedy=_ELSEWHERE),
    **_all("max_output_tokens max_completion_tokens max_new_tokens", remedy=_ELSEWHERE),
    **_all("n_predict num_predict reasoning_budget thinking_budget_tokens", -1, remedy=_ELSEWHERE),
    **_all("logprobs top_logprobs n_probs prompt_logprobs echo", False, remedy=_ELSEWHERE),
    **_all("n n_cmpl best_of", 1, remedy=_ELSEWHERE),
    **_all(
        "guided_json guided_regex guided_choice guided_grammar structured_outputs structural_tag",
        remedy="use json_schema, regex or grammar",
    ),
    **_all("chat_template template", remedy="a request cannot supply a template"),
    # Samplers.
    **_all("typical_p typ_p tfs_z tfs length_penalty", 1),
    **_all("mirostat dry_multiplier xtc_probability dynatemp_range top_a smoothing_factor", 0),
    **_all("epsilon_cutoff eta_cutoff no_repeat_ngram_size min_tokens n_indent", 0),
    **_all("top_n_sigma t_max_predict_ms", -1, 0),
    **_all("adaptive_target", -1, -0.01, 0),  # SillyTavern's "off" is -0.01
    **_all("use_beam_search include_stop_str_in_output grammar_lazy post_sampling_probs", False),
    **_all("stop_token_ids bad_words allowed_token_ids logits_processors grammar_triggers"),
    **_all("truncate_prompt_tokens documents"),
    **_all("skip_special_tokens do_sample", True),
    **_all("reasoning_format", "auto", "deepseek"),
}

# Of vLLM, llama.cpp, Text Embeddings Inference, Jina and Cohere, for embedding and reranking.
LACKING_IN_RETRIEVAL = {
    **dict.fromkeys(Options.__annotations__, Lacking(remedy="it is set when the server starts")),
    **_all("input inputs content prompt messages texts", remedy=_ELSEWHERE),
    **_all("task input_type instruction", remedy="use prompt_name, or put the words in the text"),
    **_all("truncate_prompt_tokens max_tokens_per_doc", remedy="use truncate"),
    **_all("truncation_direction", "right", "Right"),
    **_all("truncation_side", "right"),
    **_all("normalize normalized use_activation", remedy="the model's own files decide that"),
    **_all("embd_normalize", remedy="the model's own files decide that"),
    **_all("add_special_tokens", True),
    **_all("late_chunking", False),
    **_all("embedding_type", "float"),
    **_all("embed_dtype", "float32"),
    **_all("endianness", "little", "native"),
    **_all("max_chunks_per_doc", 1),
    **_all("rank_fields", ["text"]),
    **_all("lora images"),
}

HARMLESS = frozenset(
    (
        # Caching and scheduling, which never change an answer here.
        *("cache_prompt", "n_cache_reuse", "id_slot", "n_keep", "n_discard", "num_keep"),
        *("timings_per_token", "backend_sampling"),
        "promptCacheKey",  # opencode's setCacheKey sends it
        # These only tune a sampler that is refused unless it is off.
        *("mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent", "adaptive_decay"),
        *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
        *("min_keep", "penalize_nl", "penalize_newline", "early_stopping"),
    )
)
