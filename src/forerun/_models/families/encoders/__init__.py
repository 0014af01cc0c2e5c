"""One file for each family of text encoders. Loading a language model imports none of them."""

from forerun._models.families.encoders import bert, embedding_gemma, nomic_bert, roberta

# Of two with one GGUF architecture, the first reads it.
ENCODERS = (bert.ENCODER, roberta.ENCODER, nomic_bert.ENCODER, embedding_gemma.ENCODER)
