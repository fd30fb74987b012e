"""Reading Fashion-MNIST (Xiao, Rasul and Vollgraf, arXiv:1708.07747; MIT licence)."""

import gzip
from pathlib import Path

import torch

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read_set(which, folder=DEBIAN_FOLDER):
    """Return the images and labels of "train", or of the test set "t10k"."""

    def read(name, header_bytes):
        path = Path(folder, name)
        if not path.exists():
            raise SystemExit(
                f"{path} is missing. Install Debian's dataset-fashion-mnist, or download the files "
                "from github.com/zalandoresearch/fashion-mnist and name their folder with --data."
            )
        data = bytearray(gzip.decompress(path.read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header_bytes)

    images = read(f"{which}-images-idx3-ubyte.gz", 16).reshape(-1, 28 * 28) / 255
    labels = read(f"{which}-labels-idx1-ubyte.gz", 8).long()
    return images, labels


def load(folder=DEBIAN_FOLDER):
    """Return the training images, split five to one into a training and a validation set."""
    images, labels = read_set("train", folder)
    cut = len(labels) * 5 // 6
    return (images[:cut], labels[:cut]), (images[cut:], labels[cut:])
