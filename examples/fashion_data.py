"""Reading Fashion-MNIST (Xiao, Rasul and Vollgraf, arXiv:1708.07747; MIT licence)."""

import gzip
from pathlib import Path

import torch

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read_set(which, folder=DEBIAN_FOLDER):
    """The images and labels of "train", or of the test set "t10k"."""

    def read(name, header):
        path = Path(folder, name)
        if not path.exists():
            raise SystemExit(
                f"{path} is missing. Install Debian's dataset-fashion-mnist, or download the files "
                "from github.com/zalandoresearch/fashion-mnist and name their folder with --data."
            )
        data = bytearray(gzip.decompress(path.read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header)

    x = read(f"{which}-images-idx3-ubyte.gz", 16).reshape(-1, 28 * 28) / 255
    return x, read(f"{which}-labels-idx1-ubyte.gz", 8).long()


def load(folder=DEBIAN_FOLDER):
    """The training images, split five to one into a training and a validation set."""
    x, y = read_set("train", folder)
    cut = len(y) * 5 // 6
    return (x[:cut], y[:cut]), (x[cut:], y[cut:])
