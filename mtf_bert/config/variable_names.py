"""The names that checkpoints give to the weights outside the blocks."""

MAIN_ENCODER = "bert"
WORDS = "bert/embeddings/word_embeddings"
POSITIONS = "bert/embeddings/position_embeddings"
TYPES = "bert/embeddings/token_type_embeddings"
RELATIVE_BIAS = "bert/encoder/relative_attention_bias"
DISTANCES = "bert/encoder/distance_embeddings"
WORD_BIAS = "cls/predictions/output_bias"
DECODER = "cls/predictions/decoder"
TRANSFORM = "cls/predictions/transform/"
POOLER = "bert/pooler"


def head_scope(name: str) -> str:
    return f"heads/{name}"
