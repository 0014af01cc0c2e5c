"""What a model can be asked for, as far as its vocabulary and templates show."""

from forerun._text.vocabulary import Vocabulary


def text_capabilities(vocabulary: Vocabulary) -> list[str]:
    return ["completion"]
