import numpy as np
import pytest

from dlakit import kmeans
from support.clustering import blobs
from support.commands import dlakit

SAMPLES = blobs(200, 4, 5).astype(np.float64)
WANTED = kmeans(SAMPLES, 5)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("points.npy", SAMPLES)


@pytest.mark.parametrize("name", ["points.npy", "cubes.npy", "one.npz", "two.npz:b", "plain.csv", "excel.csv"])
def test_every_format_gives_the_librarys_result(name, tmp_path):
    np.save("cubes.npy", np.asfortranarray(SAMPLES.reshape(-1, 2, 2)))
    np.savez_compressed("one.npz", x=SAMPLES, labels=np.zeros(200))
    np.savez("two.npz", a=SAMPLES + 1, b=SAMPLES)
    np.savetxt("plain.csv", SAMPLES, delimiter=",")
    text = (tmp_path / "plain.csv").read_text().replace(",", ";").replace(".", ",")
    (tmp_path / "excel.csv").write_text(f"Points;;;\n;;;\na;b;c;d\n{text};;;\n", "utf-8-sig", newline="\r\n")
    report = dlakit("cluster", name, "-k", 5, "-o", "out.npz", "--json").json
    assert (report["samples"], report["features"], report["inertia"]) == (200, 4, WANTED.inertia)
    assert report["sizes"] == np.bincount(WANTED.assignments).tolist()
    with np.load("out.npz") as written:
        np.testing.assert_array_equal(written["centroids"], WANTED.centroids)
        np.testing.assert_array_equal(written["assignments"], WANTED.assignments)


@pytest.mark.parametrize("start", ["c.csv", "points.clusters.npz"])
def test_results_can_be_text_and_can_start_another_run(start):
    text = dlakit("cluster", "points.npy", "-k", 5, "--centroids", "c.csv", "--assignments", "a.csv").text
    assert "200 samples of 4 features, in 5 clusters" in text
    np.testing.assert_array_equal(np.loadtxt("c.csv", delimiter=","), WANTED.centroids)
    np.testing.assert_array_equal(np.loadtxt("a.csv", int), WANTED.assignments)
    again = dlakit("cluster", "points.npy", "-k", 5, "--init", start, "--tolerance", 1, "-o", "b.npz", "--json").json
    assert (again["inertia"], again["iterations"]) == (WANTED.inertia, 1)


def test_notices():
    np.save("few.npy", np.arange(20) % 3)
    assert "only 3 distinct samples" in dlakit("cluster", "few.npy", "-k", 5).err
    hurried = dlakit("cluster", "points.npy", "-k", 30, "--init", "random", "--max-iterations", 1, "--tolerance", 0)
    assert "still moving after 1 iterations" in hurried.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv"], "cannot read absent.csv"),
        (["book.xlsx"], "book.xlsx is a workbook. Save the sheet as CSV."),
        (["nan.npy"], "nan.npy: row 1 of the samples holds NaN"),
        (["cut.npy"], "cut.npy is truncated or damaged"),
        (["points.npy", "--columns", "1"], "points.npy is an array, not text"),
        (["points.npy", "--init", "best"], "'best' is not a valid init"),
        (["points.npy", "-o", "out.csv"], "use --centroids and --assignments"),
        (["points.npy", "--centroids", "points.npy"], "the command also needs it"),
    ],
)
def test_refusals_write_nothing(arguments, message, tmp_path):
    np.save("nan.npy", [[0], [np.nan]])
    (tmp_path / "cut.npy").write_bytes((tmp_path / "points.npy").read_bytes()[:500])
    assert message in dlakit("cluster", *arguments, "-k", 2).refusal
    assert not list(tmp_path.glob("*.npz"))


def test_an_earlier_result_of_another_size_is_refused_for_its_size():
    np.savez("earlier.npz", centroids=WANTED.centroids, assignments=WANTED.assignments)
    refusal = dlakit("cluster", "points.npy", "-k", 3, "--init", "earlier.npz").refusal
    assert "the initial centroids are 5 x 4, and must be 3 x 4" in refusal
