"""Trains lenet.prototxt on MNIST in NumPy: python train.py MNIST_FOLDER OUT.caffemodel

MNIST is by Yann LeCun, Corinna Cortes and Christopher Burges. The folder holds its gzipped IDX files.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dlakit.base.caffe_schema import message_class

EPOCHS, BATCH, RATE, MOMENTUM, DECAY = 5, 50, 0.04, 0.9, 2e-4
SHAPES = {"conv1": (16, 1, 5, 5), "conv2": (32, 16, 5, 5), "ip1": (64, 512), "ip2": (10, 64)}

# Each layer returns its result, and a function from the result's gradient to its input's. Images are NHWC.


def dense(x, blobs, gradients):
    weight = blobs[0].reshape(len(blobs[0]), -1)

    def backward(dy):
        gradients[:] = (dy.T @ x).reshape(blobs[0].shape), dy.sum(axis=0)
        return dy @ weight

    return x @ weight.T + blobs[1], backward


def convolution(x, blobs, gradients):
    patches = sliding_window_view(x, (5, 5), axis=(1, 2))
    rows, height, width = patches.shape[:3]
    y, dense_backward = dense(patches.reshape(rows * height * width, -1), blobs, gradients)

    def backward(dy):
        spread, dx = dense_backward(dy.reshape(y.shape)).reshape(patches.shape), np.zeros_like(x)
        for top, left in np.ndindex(5, 5):
            dx[:, top : top + height, left : left + width] += spread[..., top, left]
        return dx

    return y.reshape(rows, height, width, -1), backward


def relu(x):
    return np.maximum(x, 0), lambda dy: dy * (x > 0)


def pool(x):
    blocks = x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1)
    y = blocks.max(axis=(2, 4), keepdims=True)
    return y[:, :, 0, :, 0], lambda dy: ((blocks == y) * dy.reshape(y.shape)).reshape(x.shape)


def flatten(x):
    """In Caffe's order, channels first."""
    planes = x.transpose(0, 3, 1, 2)
    return planes.reshape(len(x), -1), lambda dy: dy.reshape(planes.shape).transpose(0, 2, 3, 1)


def find_gradients(pixels, labels, blobs, gradients):
    x, tape = pixels[..., None] / np.float32(255), []
    for layer in ("conv1", relu, pool, "conv2", relu, pool, flatten, "ip1", relu, "ip2"):
        if layer in blobs:
            x, backward = (convolution if x.ndim == 4 else dense)(x, blobs[layer], gradients[layer])
        else:
            x, backward = layer(x)
        tape.append(backward)
    probabilities = np.exp(x - x.max(axis=1, keepdims=True))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    dy = (probabilities - np.eye(10, dtype=np.float32)[labels]) / len(x)
    for backward in reversed(tape):
        dy = backward(dy)


def train(pixels, labels):
    random = np.random.default_rng(0)
    blobs = {
        name: [np.float32(random.normal(0, np.prod(shape[1:]) ** -0.5, shape)), np.zeros(shape[0], np.float32)]
        for name, shape in SHAPES.items()
    }
    velocities = {name: [np.zeros_like(blob) for blob in pair] for name, pair in blobs.items()}
    gradients = {name: [] for name in blobs}
    batches = np.concatenate([random.permutation(len(pixels)) for _ in range(EPOCHS)]).reshape(-1, BATCH)
    for step, rows in enumerate(batches):
        shifted = np.roll(pixels[rows], random.integers(-2, 3, 2), axis=(1, 2))
        find_gradients(shifted, labels[rows], blobs, gradients)
        rate = RATE * min((step + 1) / 100, 1 - step / len(batches))
        for name in blobs:
            for blob, velocity, gradient in zip(blobs[name], velocities[name], gradients[name], strict=True):
                velocity[:] = MOMENTUM * velocity + rate * (gradient + DECAY * blob)
                blob -= velocity
    return blobs


def read_idx(path, header_bytes):
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def caffemodel(blobs):
    net = message_class("NetParameter")(name="SmallLeNet")
    for name, arrays in blobs.items():
        layer = net.layer.add(name=name, type="Convolution" if arrays[0].ndim == 4 else "InnerProduct")
        for array in arrays:
            layer.blobs.add(shape={"dim": array.shape}, data=array.ravel().tolist())
    return net.SerializeToString()


if __name__ == "__main__":
    folder, destination = map(Path, sys.argv[1:])
    pixels = read_idx(folder / "train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    destination.write_bytes(caffemodel(train(pixels, read_idx(folder / "train-labels-idx1-ubyte.gz", 8))))
