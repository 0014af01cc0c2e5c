"""What llama.cpp's own code makes of a draft head, driven as its `draft-mtp` drives it."""

import contextlib
import ctypes

import numpy as np


class PeerHead:
    def __init__(self, model, head, *, has_cache):
        self._paths, self._has_cache = (model, head), has_cache

    def logits(self, text, guesses):
        """As `Mtp.logits` in heads.py."""
        with contextlib.ExitStack() as stack:
            model = _Context(stack, self._paths[0])
            head = _Context(stack, self._paths[1], model)
            states = model.read(text[:-1], 0)[1]
            if self._has_cache:
                head.read(text[:-1], 0, [np.zeros_like(states[0]), *states[:-1]])
            for depth, token in enumerate([text[-1], *guesses]):
                position = len(text) - 1 + depth * self._has_cache
                logits, states = head.read([token], position, states[-1:])
        return logits


class _Context:
    def __init__(self, stack, path, target=None):
        import llama_cpp as c

        c._logger.set_verbose(False)
        how = c.llama_model_default_params()
        how.load_mtp = True
        model = c.llama_model_load_from_file(str(path).encode(), how)
        assert model
        stack.callback(c.llama_model_free, model)
        how = c.llama_context_default_params()
        how.n_ctx, how.n_threads, how.n_threads_batch = 256, 1, 1
        if target:
            how.ctx_type, how.ctx_other = c.LLAMA_CONTEXT_TYPE_MTP, target.context
        self.context = c.llama_init_from_model(model, how)
        assert self.context
        stack.callback(c.llama_free, self.context)
        c.llama_set_embeddings_nextn(self.context, True, True)
        self._batch = c.llama_batch_ext_init(self.context)
        stack.callback(c.llama_batch_ext_free, self._batch)
        self.width = target.width if target else c.llama_model_n_embd(model)
        self._tokens = c.llama_vocab_n_tokens(c.llama_model_get_vocab(model))

    def read(self, tokens, position, states=None):
        """The last token's logits, and each token's state."""
        import llama_cpp as c

        c.llama_batch_ext_clear(batch := self._batch)
        for at, token in enumerate(tokens):
            c.llama_batch_ext_add_token(batch, 0, token)
            c.llama_batch_ext_set_pos(batch, at, ctypes.byref(c.llama_pos(position + at)))
            c.llama_batch_ext_set_output_logits(batch, at, True)
            if states:
                data = states[at].ctypes.data_as(ctypes.POINTER(ctypes.c_float))
                assert c.llama_batch_ext_set_embd_state(
                    batch, at, c.llama_embd(data, 1, self.width)
                )
        assert c.llama_process(self.context, c.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        rows = (c.llama_get_embeddings_nextn_ith(self.context, at) for at in range(len(tokens)))
        logits = c.llama_get_logits_ith(self.context, len(tokens) - 1)
        return np.array(logits[: self._tokens]), [np.float32(row[: self.width]) for row in rows]
