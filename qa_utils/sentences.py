"""Where the sentences of a text stand."""

import sentencex


def sentence_spans(text: str) -> list[tuple[int, int]]:
    """Character offsets of each sentence, in order, end exclusive. Only whitespace lies around and between them."""
    spans = []
    for boundary in sentencex.get_sentence_boundaries("en", text):
        start, end = boundary["start_index"], boundary["end_index"]
        sentence = text[start:end]
        if sentence.strip():
            spans.append((end - len(sentence.lstrip()), start + len(sentence.rstrip())))
    return spans
