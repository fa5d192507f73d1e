"""One of every result. Run under a release, this writes its files for `test_stored.py`."""

import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
from flax import serialization

import jaxdecomp as jd
from jaxdecomp.sklearn import PCA

X = np.float32(np.sin(np.arange(48.0).reshape(12, 4) ** 2) * [4, 3, 2, 1] + 5)


def results():
    gram = X.T @ X
    return {
        "eigh": jd.eigh(gram, 2),
        "svd": jd.svd(X, 2),
        "full svd": jd.svd(X),
        "within": jd.svd(X, 3, error=0.3),
        "eig": jd.eig(X[:4], 1),
        "pca": jd.pca(X, 2, whiten=True),
        "moments": jd.moments(X[:8]),
        "lanczos": jd.lanczos(gram, 3),
        "density": jd.spectral_density(gram, steps=3, probes=2),
        "logdet": jd.logdet(gram),
    }


if __name__ == "__main__":
    stem, found = sys.argv[1], results()
    Path(f"{stem}.pickle").write_bytes(pickle.dumps(found | {"estimator": PCA(2).fit(X[:8])}))
    Path(f"{stem}.flax").write_bytes(serialization.to_bytes(found))
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{folder}/orbax", found)
        checkpointer.wait_until_finished()
        Path(folder, "orbax", "commit_success.txt").write_text("")  # it names the folder
        shutil.make_archive(f"{stem}.orbax", "zip", f"{folder}/orbax")
