"""Tests for reading class embeddings from CSV, word vector and MATLAB files."""

import gzip

import numpy as np
import pytest
import scipy.io

from tcgl_jax import UserError
from tcgl_jax.data_pipelines.datasets.class_embeddings import word_vectors
from tcgl_jax.data_pipelines.datasets.class_embeddings.loading import read_class_embeddings

CLASSES = ["JumpRope", "Café"]
EXPECTED_EMBEDDINGS = [[1, 0.5], [-2, 0]]


@pytest.mark.parametrize(
    "text",
    [
        "jump_rope,1,0.5\ncafé,-2,0\nother,3,3\n",
        "\ufeffAttributes, v2\r\n\r\nclass;a;b;\r\nJUMP ROPE;1;0,5;\r\n;;;\r\nCafe\u0301;-2;FALSE;\r\n",
        'class\ta\tb\n\t"Café"\t-2\t0\n\tJump-Rope\t1.0\t5e-1\n',
        'Café,"-2,0",0\nJumpRope,yes,"0,5"',
    ],
)
def test_csv_embeddings_accept_spreadsheet_dialects(tmp_path, text):
    (tmp_path / "a.CSV").write_bytes(text.encode())
    np.testing.assert_array_equal(read_class_embeddings(tmp_path / "a.CSV", CLASSES), EXPECTED_EMBEDDINGS)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "JumpRope,1,2\n", "no vector for 1 of the 2 classes: 'Café'"),
        ("a.csv", "JumpRope,1,2\nCafé,1\n", "has 1 values for 'Café'"),
        ("a.csv", "JumpRope,1,2\nCafé,,1\n", "line 2"),
        ("a.csv", "JumpRope,1,2\nCafé,0,0\n", "all zeros"),
        ("a.csv", "JumpRope,1,2\njump rope,1,3\n", "listed twice"),
        ("a.csv", 'JumpRope,"1,250",2.5\nCafé,1,2\n', "decimal or thousands"),
        ("a.csv", "0,JumpRope,1\n1,Café,2\n", "starts with a class"),
        ("a.txt", "jump 1 2\ncafé 1 2\n", "no word 'rope'"),
        ("a.bin", "words", "not a file of word vectors"),
        ("a.mat", "words", "not a MATLAB file"),
    ],
)
def test_read_class_embeddings_rejects_invalid_file(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        read_class_embeddings(tmp_path / name, CLASSES)


@pytest.mark.parametrize("name", ["a.txt", "a.bin", "a.bin.gz"])
def test_word_embeddings_use_phrase_or_mean_of_words(tmp_path, name, monkeypatch):
    monkeypatch.setattr(word_vectors, "_CHUNK_BYTES", 7)  # Every record crosses a chunk boundary.
    vectors = {"Jump": [9, 9], "jump": [2, 0], "rope": [0, 1], "Café": [-2, 0], "Tai_Chi": [3, 4], "tai": [1, 1]}
    content = b"6 2\n"
    for word, vector in vectors.items():
        values = np.float32(vector).tobytes() if "bin" in name else " ".join(map(str, vector)).encode()
        content += word.encode() + b" " + values + b"\n"
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    actual = read_class_embeddings(tmp_path / name, [*CLASSES, "TaiChi", "jump and rope"])
    np.testing.assert_array_equal(actual, [*EXPECTED_EMBEDDINGS, vectors["Tai_Chi"], EXPECTED_EMBEDDINGS[0]])


def test_matlab_matrix_uses_class_names_or_alphabetical_order(tmp_path):
    path = tmp_path / "a.mat"
    matrix = np.uint8([[1, 0], [1, 1], [0, 1]])
    name_fields = {"attribute_name": np.array(["a", "b", "c"], object), "class_name": np.array(CLASSES, object)}
    scipy.io.savemat(path, {"class_attributes": {"matrix": matrix, **name_fields}})
    np.testing.assert_array_equal(read_class_embeddings(path, CLASSES), matrix.T)

    scipy.io.savemat(path, {"class_attributes": {"matrix": matrix}})
    np.testing.assert_array_equal(read_class_embeddings(path, CLASSES), matrix.T[::-1])
    with pytest.raises(UserError, match="names none of the classes"):
        read_class_embeddings(path, ["w", "x", "y", "z"])


def test_matlab_reader_selects_ucf101_in_xu_label_file(real_data_directory):
    path = real_data_directory / "protocols/xu_zero_shot/Label.mat"
    ucf101_vectors = scipy.io.loadmat(path, simplify_cells=True)["VideoLabel"]["UCF101"]["WordVec"]
    actual = read_class_embeddings(path, ["HandStandPushups", "biking", "Basketball"])
    np.testing.assert_allclose(actual, ucf101_vectors[[36, 10, 7]])


def test_matlab_file_with_several_matrices_requires_name_or_size(tmp_path):
    path = tmp_path / "a.mat"
    word_matrix = np.array([[1, 2], [3, 4], [5, 6]])
    square_matrix = np.array([[1, 2], [0, 1]])
    scipy.io.savemat(path, {"square": square_matrix, "w2v": word_matrix, "names": np.array(CLASSES, object)})
    with pytest.raises(UserError, match=r"several matrices.*square \(2 values per class\), w2v \(3.*a\.mat:w2v"):
        read_class_embeddings(path, CLASSES)
    with pytest.raises(UserError, match=r"no matrix 'x'.*square.*w2v"):
        read_class_embeddings(tmp_path / "a.mat:x", CLASSES)
    np.testing.assert_array_equal(read_class_embeddings(tmp_path / "a.mat:w2v", CLASSES), word_matrix.T)
    np.testing.assert_array_equal(read_class_embeddings(tmp_path / "a.mat:square", CLASSES), square_matrix.T)
    # A stored run supplies the size of the embeddings that it was trained with.
    np.testing.assert_array_equal(read_class_embeddings(path, CLASSES, embedding_size=3), word_matrix.T)
