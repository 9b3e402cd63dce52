"""Yinyang, and the devices, assign exactly as Lloyd does."""

import dataclasses

import numpy as np
import pytest

from dlakit.base.workers import Workers
from dlakit.cluster import iteration, kernels
from dlakit.cluster.assignment import Fastest, Lloyd, Yinyang
from dlakit.cluster.iteration import Settings, choose_assigner, iterate
from dlakit.cluster.means import update
from dlakit.cluster.samples import Samples
from support.clustering import accelerators, blobs, squared_distances
from support.devices import DEVICES, require_device


def steps(values, clusters, settings, count):
    """After each step: the assigner, the centroids that it was given, its labels and its share of Lloyd's work."""
    samples, centroids = Samples(values, Workers(1)), values[:clusters].copy()
    assigner, labels = choose_assigner(samples, centroids, settings), np.full(len(values), -1, np.int32)
    for _ in range(count):
        work = sum(moves.work for moves in assigner.assign(centroids, labels)) / len(values)
        yield assigner, centroids, labels, work
        update(samples, centroids, labels, np.bincount(labels, minlength=clusters), np.ones(clusters, bool))


def small_device(**limits):
    device = require_device("opencl")
    return type(device)(dataclasses.replace(device.info, **limits))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("features", "groups"), [(2, 1), (3, 2), (24, 20)])
def test_each_yinyang_step_is_a_lloyd_step_with_less_work(features, groups, device):
    values = blobs(2000, features, 150)
    for _, centroids, labels, work in steps(
        values, 150, Settings(0, None, groups, accelerators=accelerators(device)), 14
    ):
        np.testing.assert_array_equal(labels, squared_distances(values, centroids).argmin(axis=1))
        last = work
    assert last < 0.6


def test_many_groups():
    values = blobs(6000, 3, 40)
    for _, centroids, labels, _ in steps(values, 600, Settings(0, groups=60), 5):
        np.testing.assert_array_equal(labels, squared_distances(values, centroids).argmin(axis=1))


def test_bounds_are_kept_only_where_they_pay():
    def methods(values):
        return [type(assigner.method) for assigner, *_ in steps(values, 64, Settings(0), 6)]

    assert methods(blobs(20000, 2, 64)) == [Lloyd] * 2 + [Yinyang] * 4
    uniform = methods(np.random.default_rng(0).random((20000, 200), np.float32))
    assert uniform == [Lloyd] * 2 + [Yinyang] * 3 + [Lloyd]


def test_the_budget_limits_the_groups():
    samples = Samples(np.zeros((10**6, 1), np.float32), Workers(1))
    centroids = np.zeros((1024, 1), np.float32)
    assert isinstance(choose_assigner(samples, centroids, Settings(0, memory_budget=2**24)), Lloyd)
    assert isinstance(choose_assigner(samples, centroids, Settings(0, memory_budget=2**26)), Fastest)
    assert choose_assigner(samples, centroids, Settings(0, None, 100, 2**26))._lower.shape == (10**6, 8)


def test_two_small_devices_share_samples_that_neither_can_hold():
    values = blobs(5001, 20, 30)
    devices = [small_device(memory=2**17, largest_group=64), small_device(memory=2**18, largest_group=8)]
    found, wanted = (
        iterate(Samples(values, Workers(1)), values[:40].copy(), Settings(0, accelerators=used))
        for used in (devices, [])
    )
    assert [device.build(kernels.NEAREST_TWO).variant.group for device in devices] == [64, 1]
    np.testing.assert_array_equal(found.centroids, wanted.centroids)
    np.testing.assert_array_equal(found.assignments, wanted.assignments)


def test_a_cycle_ends_the_run(monkeypatch):
    def swap(samples, centroids, *_):
        centroids[:] = centroids[::-1].copy()

    monkeypatch.setattr(iteration, "update", swap)
    values = blobs(100, 2, 2)
    assert iterate(Samples(values, Workers(1)), values[:2].copy(), Settings(0)).iterations == 3
