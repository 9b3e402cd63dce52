import gzip
import struct
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from dlakit.base.errors import DataError, Error, FileError
from dlakit.data.datasets import open_data
from dlakit.data.preprocessing import Preprocessing

SHAPES = {"x": (1, 1, 5, 6)}
HALF = Preprocessing(pixel_scale=0.5)
PIXELS = np.random.default_rng(0).integers(0, 256, (7, 5, 6), np.uint8)
BATCH = PIXELS[:, None] * np.float32(0.5)
LABELS = np.array([3, 1, 4, 1, 5, 9, 2], np.uint8)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def rows(data, name="x"):
    return np.concatenate([batch[name] for batch in data.batches(3)])


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plain-idx3").write_bytes(idx(PIXELS))
    (tmp_path / "zipped.gz").write_bytes(gzip.compress(idx(PIXELS)))
    (tmp_path / "labels-idx1").write_bytes(idx(LABELS))
    np.save("pictures.npy", PIXELS)
    np.save("batch.npy", BATCH.astype(">f8"))
    np.save("column_major.npy", np.asfortranarray(BATCH))
    np.save("flat.npy", PIXELS.reshape(7, -1))
    np.save("one_hot.npy", np.eye(10)[LABELS])
    np.savez_compressed("set.npz", grey=PIXELS[..., None], label=LABELS)
    np.savez("two.npz", train=PIXELS[:2], test=PIXELS)
    (tmp_path / "folder").mkdir()
    for index, picture in enumerate(PIXELS):
        Image.fromarray(picture).save(f"folder/digit {index}.PNG")
    (tmp_path / "folder/._digit 0.PNG").write_bytes(b"left by macOS")
    (tmp_path / "folder/notes.txt").write_text("not an image")
    return tmp_path


@pytest.mark.parametrize(
    "source",
    [
        *["plain-idx3", "zipped.gz", "pictures.npy", "batch.npy", "column_major.npy", "flat.npy"],
        *["set.npz", "set.npz:grey", "two.npz:test", "folder", PIXELS, BATCH, {"x": BATCH}],
    ],
)
def test_every_source_gives_the_same_batches_every_time(files, source):
    data = open_data(source, SHAPES, HALF, labels="labels-idx1")
    assert len(data) == 7
    assert rows(data).dtype == np.float32
    assert np.array_equal(rows(data), BATCH)
    sample = data.sample(4)
    assert np.array_equal(rows(sample), BATCH[sample.indices])
    assert np.array_equal(sample.labels, LABELS[sample.indices])


def test_sample_is_seeded_and_spans_the_set():
    data = open_data(np.zeros((1000, 1)), {"x": (1, 1)}, None)
    assert np.array_equal(data.sample(50).indices, data.sample(50).indices)
    assert not np.array_equal(data.sample(50).indices, data.sample(50, seed=1).indices)
    assert len(set(data.sample(50).indices)) == 50
    assert np.ptp(data.sample(50).indices) > 800


def test_compressed_file_is_streamed(tmp_path):
    np.savez_compressed(tmp_path / "big.npz", np.zeros((400, 1, 128, 128), np.float32))
    tracemalloc.start()
    count = sum(len(batch["x"]) for batch in open_data(tmp_path / "big.npz", {"x": (1, 1, 128, 128)}, None).batches(4))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 400
    assert peak < 400 * 128 * 128 * 4 / 8


@pytest.mark.parametrize("one", [PIXELS[0], PIXELS[0, ..., None], np.dstack([PIXELS[0]] * 3), BATCH[0]])
def test_one_item_needs_no_batch_axis(one):
    assert np.array_equal(rows(open_data(one, SHAPES, HALF)), BATCH[:1])


def test_several_inputs_come_from_one_npz(files):
    shapes = {"a": (1, 1, 5, 6), "b": (1, 2)}
    np.savez("named.npz", a=PIXELS, b=np.ones((7, 2)))
    np.savez("grouped.npz", **{"input/a": BATCH, "input/b": np.ones((7, 2))})
    for source in ("named.npz", "grouped.npz:input"):
        assert np.array_equal(rows(open_data(source, shapes, HALF), "a"), BATCH)
    with pytest.raises(DataError, match=r"needs the arrays a, b. Pick grouped\.npz:input"):
        open_data("grouped.npz", shapes, HALF)
    with pytest.raises(DataError, match="batch a has 7, batch b has 3"):
        open_data({"a": BATCH, "b": np.ones((3, 2))}, shapes, HALF)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.npy", "cannot read missing.npy: No such file"),
        ("two.npz", r"Pick one as two.npz:KEY from: train \(2 x 5 x 6, uint8\), test"),
        ("two.npz:tset", "has no array 'tset'"),
        (PIXELS.astype(np.int64), "holds int64 values. Convert it with astype"),
        (np.zeros((2, 6, 5, 1)), "takes N x 1 x 5 x 6. Transpose it"),
        (np.zeros((2, 3, 5, 6), np.uint8), "pictures are N x H x W, or N x H x W x C"),
        (BATCH[:0], "has no rows"),
        (np.where(np.arange(7).reshape(7, 1, 1, 1) == 4, np.nan, BATCH), r"batch\[4\] holds nan"),
        ({"y": BATCH}, "the model's inputs are x"),
    ],
)
def test_unsuitable_data_is_refused(files, source, message):
    with pytest.raises(Error, match=message):
        rows(open_data(source, SHAPES, HALF))


@pytest.mark.parametrize("name", ["plain-idx3", "zipped.gz", "pictures.npy", "set.npz"])
@pytest.mark.parametrize("kept", [0.05, 0.8])
def test_truncated_file_is_refused(files, name, kept):
    content = (files / name).read_bytes()
    (files / name).write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(FileError, match=f"{name} is truncated or damaged"):
        rows(open_data(name, SHAPES, HALF))


def test_objects_are_not_unpickled(files):
    np.save("objects.npy", np.array([{}] * 7))
    with pytest.raises(DataError, match="holds object values"):
        open_data("objects.npy", SHAPES, HALF)
    with pytest.raises(FileError, match="holds object values"):
        open_data(BATCH, SHAPES, HALF, labels="objects.npy")


def test_empty_folders_and_databases_are_refused(tmp_path):
    with pytest.raises(DataError, match="holds no images"):
        open_data(tmp_path, SHAPES, HALF)
    (tmp_path / "data.mdb").touch()
    with pytest.raises(FileError, match=r"data\.mdb is empty"):
        open_data(tmp_path, SHAPES, HALF)
    (tmp_path / "data.mdb").write_bytes(bytes(100))
    with pytest.raises(FileError, match="cannot open the LMDB"):
        open_data(tmp_path, SHAPES, HALF)


def test_pictures_without_preprocessing_are_refused_with_the_flags():
    with pytest.raises(DataError, match="Pass --pixel-scale, --mean, --std and --channel-order"):
        open_data(PIXELS, SHAPES, None)


@pytest.mark.parametrize("labels", [None, "set.npz", "set.npz:label", "one_hot.npy"])
def test_labels_from_arrays(files, labels):
    assert np.array_equal(open_data("set.npz", SHAPES, HALF, labels=labels).labels, LABELS)


@pytest.mark.parametrize(
    ("top", "line"),
    [
        ("", "digit {}.PNG {}\n"),
        ("\ufefffile,label\r\n", "digit {}.png,{}\r\n"),
        ("Digits of 2024\n\n# checked\n", '"val\\folder\\digit {}.PNG";{};\n;;\n'),
        ("", "./digit {}.PNG\t{}.0 \n"),
        ("label\n", "{1}\n"),
        ("", "{1:e}, digit {0}.PNG, fine\n"),
        ("id,file,Label,score\n", "{0},digit {0}.PNG,{1},1\n"),
    ],
)
def test_label_lists_as_people_save_them(files, top, line):
    text = top + "".join(line.format(index, label) for index, label in enumerate(LABELS))
    (files / "list.txt").write_bytes(text.encode())
    assert np.array_equal(open_data("folder", SHAPES, HALF, labels="list.txt").labels, LABELS)


@pytest.mark.parametrize("labels", ["labels-idx1", "list.txt"])
def test_labels_without_names_get_a_notice_where_the_files_do_not_sort_by_number(files, caplog, labels):
    np.savetxt("list.txt", LABELS)
    open_data("folder", SHAPES, HALF, labels=labels)
    assert not caplog.text
    (files / "folder/digit 6.PNG").rename("folder/digit 10.PNG")
    open_data("folder", SHAPES, HALF, labels=labels)
    assert "in which digit 10.PNG comes before digit 2.PNG. If that is not their order" in caplog.text


def test_list_selects_its_files_and_says_so(files, caplog):
    (files / "list.txt").write_text("digit 5.PNG 9\ngone.png 0\ndigit 2.PNG 4\n")
    data = open_data("folder", SHAPES, HALF, labels="list.txt")
    assert np.array_equal(rows(data), BATCH[[2, 5]])
    assert data.labels.tolist() == [4, 9]
    assert "lists 1 file(s) that the data lacks, such as gone.png" in caplog.text
    assert "5 image(s) have no label" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("digit 0.PNG 1\ndigit 1.PNG cat\n", "line 2: 'digit 1.PNG cat'"),
        ("digit 0.PNG -1\n", "line 1"),
        ("file,label\ndigit 0.PNG,n/a\ndigit 1.PNG,1\n", "line 2"),
        ("digit 0.PNG,1,2\n", "does not give one file one class"),
        ("digit 0.PNG 1\ndigit 0.PNG 2\n", "two labels, 1 and 2"),
        ("other.png 1\n", "names none of the images"),
        ("1\n2\n", "has 2 labels, and the data has 7 items"),
        ("\n", "is empty"),
    ],
)
def test_bad_label_lists_are_refused(files, text, message):
    (files / "list.txt").write_text(text)
    with pytest.raises(Error, match=message):
        open_data("folder", SHAPES, HALF, labels="list.txt")


@pytest.mark.parametrize(("folders", "labels"), [(["10", "2"], [10, 2]), (["dog", "cat"], [0, 1])])
def test_labels_from_class_folders(tmp_path, folders, labels):
    for folder in folders:
        (tmp_path / folder).mkdir()
        Image.fromarray(PIXELS[0]).save(tmp_path / folder / "a.png")
    assert open_data(tmp_path, SHAPES, HALF).labels.tolist() == labels


def test_mnist(data):
    mnist = data / "images/mnist"
    digits = open_data(
        mnist / "t10k-images-idx3-ubyte.gz", {"x": (1, 1, 28, 28)}, HALF, labels=mnist / "t10k-labels-idx1-ubyte.gz"
    )
    assert (len(digits), digits.labels[:5].tolist()) == (10000, [7, 2, 1, 0, 4])
