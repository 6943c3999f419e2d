"""Class embeddings as the mean of word vectors, streamed from a word2vec, fastText or GloVe file of any size."""

import gzip
import re
import zlib
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from tcgl_jax.data_pipelines.datasets.class_names import class_name_to_text, get_class_key
from tcgl_jax.errors import UserError

# The Google News vectors omit these words, so a class name may contain them without a vector.
_STOP_WORDS = ("a", "and", "of", "to")
_CHUNK_BYTES = 1 << 22
_FLOAT32_BYTES = 4
# A number, followed by at least one more value.
_TEXT_VECTOR_PATTERN = re.compile(rb"[-+]?[.,]?\d\S*\s+\S")


def _parse_binary_format(file: IO[bytes], vocabulary: Container[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the words of `vocabulary`, in any letter case, with their vectors from a binary word2vec file."""
    _, dimension = map(int, file.readline().split())
    record_pattern = re.compile(rb"\n?(?P<word>[^ ]*) (?P<vector>.{%d})" % (_FLOAT32_BYTES * dimension), re.DOTALL)
    buffer = b""
    while chunk := file.read(_CHUNK_BYTES):
        buffer += chunk
        offset = 0
        while record := record_pattern.match(buffer, offset):
            offset = record.end()
            word = record["word"].decode(errors="replace")
            if word.casefold() in vocabulary:
                yield word, np.frombuffer(record["vector"], "<f4")
        buffer = buffer[offset:]


def _parse_text_format(file: IO[bytes], vocabulary: Container[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the words of `vocabulary`, in any letter case, with their vectors from a file of one word per line."""
    for line in file:
        fields = line.split(maxsplit=1)
        if len(fields) != 2:
            continue
        encoded_word, values = fields
        word = encoded_word.decode("utf-8-sig", "replace")
        # In a title line, or one of GloVe's few multi-word entries, the first word is not followed by a number.
        if word.casefold() in vocabulary and _TEXT_VECTOR_PATTERN.match(values):
            yield word, np.array(values.replace(b",", b".").split(), np.float32)


def _read_word_vectors(path: Path, vocabulary: Container[str]) -> dict[str, np.ndarray]:
    """Returns the vector of each case-folded word of `vocabulary` that the file contains."""
    parse_file = _parse_binary_format if ".bin" in path.name.lower() else _parse_text_format
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    word_vectors: dict[str, np.ndarray] = {}
    try:
        with open_file(path, "rb") as file:
            for word, vector in parse_file(file, vocabulary):  # type: ignore[arg-type]
                # Prefer the lowercase spelling, and otherwise the first, since the files are sorted by frequency.
                if word.islower() or word.casefold() not in word_vectors:
                    word_vectors[word.casefold()] = vector
    except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is not a file of word vectors: {error}.") from None
    dimensions = {len(vector) for vector in word_vectors.values()}
    if len(dimensions) > 1:
        raise UserError(f"The word vectors in {path} must all have the same length, got {sorted(dimensions)}.")
    return word_vectors


def _get_phrases(words: list[str]) -> list[str]:
    """Returns the spellings of `words` as a single token, in order of preference."""
    return ["_".join(words), "".join(words)]


def read_word_embeddings(path: Path, classes: Sequence[str]) -> dict[str, np.ndarray]:
    """Embeds each class as the vector of its whole name, if the file has one, or else as the mean over its words.

    Args:
        path: A file of word vectors, which may be gzipped. It is binary if its name contains `.bin`.
        classes: The class names.

    Returns:
        The embedding [E] of each class, by `get_class_key`.

    Raises:
        UserError: If the file cannot be parsed, or lacks a word that a class needs.
    """
    words_by_class = {name: re.findall(r"[^\W_]+", class_name_to_text(name)) for name in classes}
    vocabulary: set[str] = set()
    for words in words_by_class.values():
        vocabulary.update(words, _get_phrases(words))
    word_vectors = _read_word_vectors(path, vocabulary)

    embeddings = {}
    for name, words in words_by_class.items():
        if phrase := next((phrase for phrase in _get_phrases(words) if phrase in word_vectors), None):
            tokens = [phrase]
        else:
            tokens = [word for word in words if word in word_vectors or word not in _STOP_WORDS] or [name]
        if missing_tokens := [token for token in tokens if token not in word_vectors]:
            raise UserError(
                f"{path} has no word {missing_tokens[0]!r}, which the class {name!r} needs. "
                "(A table with a row for each class must have the extension .csv.)"
            )
        embeddings[get_class_key(name)] = np.mean([word_vectors[token] for token in tokens], axis=0)
    return embeddings
