"""Rebuilds a SentencePiece BPE tokenizer, which GGUF calls `llama`."""

from headrace.core.fields import Json
from headrace.text.gguf.metadata import Metadata, invalid, quote, read_flag, read_list, read_value
from headrace.text.gguf.vocabulary import TOKENS_KEY, TokenType, Vocabulary

SPACE = "\u2581"  # SentencePiece writes a space as this character.
MAX_PIECE_CHARACTERS = 512  # SentencePiece trains no longer piece. Finding a piece's merges takes quadratic time.
_SCHEME_KEY = "tokenizer.ggml.metaspace.prepend_scheme"


def sentencepiece_fields(metadata: Metadata, vocabulary: Vocabulary) -> Json:
    """Returns the fields of tokenizer.json that depend on the kind of tokenizer."""
    scheme = read_value(metadata, _SCHEME_KEY, str)
    normalizers: list[Json] = []
    pre_tokenizer = None
    if read_flag(metadata, "tokenizer.ggml.normalizer.nfc", False):
        normalizers.append({"type": "NFC"})
    if scheme is None:
        # As in Llama 2, a space goes at the start of the text and after each special token.
        adds_space = read_flag(metadata, "tokenizer.ggml.add_space_prefix", True)
        if adds_space:
            normalizers.append({"type": "Prepend", "prepend": SPACE})
        normalizers.append({"type": "Replace", "pattern": {"String": " "}, "content": SPACE})
    elif scheme in ("always", "first", "never"):
        adds_space = scheme != "never"
        pre_tokenizer = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
    else:
        raise invalid(_SCHEME_KEY, f"must be always, first or never, not {quote(scheme)}")

    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if adds_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = vocabulary.text_of("unknown")
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": pre_tokenizer,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": unknown if unknown in vocabulary.ids else None,
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": vocabulary.ids,
            "merges": _find_merges(metadata, vocabulary),
        },
    }


def _find_merges(metadata: Metadata, vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Returns every pair of pieces that makes a third, with the pair that SentencePiece would merge first in front."""
    scores = read_list(metadata, "tokenizer.ggml.scores", float, len(vocabulary.tokens))
    pieces = {token: scores[id] for token, id in vocabulary.ids.items() if vocabulary.types[id] == TokenType.NORMAL}
    merges = []
    for piece in pieces:
        if len(piece) > MAX_PIECE_CHARACTERS:
            raise invalid(f"{TOKENS_KEY}[{vocabulary.ids[piece]}]", f"has {len(piece):,} characters, too many")
        for cut in range(len(piece) - 1, 0, -1):
            if piece[:cut] in pieces and piece[cut:] in pieces:
                merges.append((piece[:cut], piece[cut:]))
    # A file that was converted without tokenizer.model has one score for all pieces. Their ids are in the same order.
    if len(set(pieces.values())) > 1:
        # Of pairs with equal scores, such as Llama 2's runs of spaces, SentencePiece merges the leftmost. Putting the
        # longer left part first does the same, since the leftmost piece is the one that has grown.
        merges.sort(key=lambda pair: (-pieces[pair[0] + pair[1]], -len(pair[0])))
    return merges
