"""RoBERTa and XLM-RoBERTa: a BERT whose positions start after the id of its padding token."""

from dataclasses import replace

from forerun._models.config import Config
from forerun._models.families.encoders import bert
from forerun._models.family import Family
from forerun._models.retrieval.encoder import EncoderConfig, EncoderFamily


def _read_hf(config: Config) -> EncoderConfig:
    return bert.read_hf(config, first_position=config.count("pad_token_id", 1, least=0) + 1)


_BERT = bert.ENCODER.family
ENCODER = EncoderFamily(
    Family(
        "roberta",
        replace(_BERT.hf, model_types=("xlm-roberta", "roberta", "camembert"), read=_read_hf),
        _BERT.gguf,
    ),
    prefixes=("", "roberta."),
    classifier={"pooler": "classifier.dense", "classifier": "classifier.out_proj"},
)
