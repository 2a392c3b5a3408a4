"""`bench score` reads its file in chunks."""

import pickle

import numpy as np
import torch

from bench.api import load_submission
from bench.evaluation import submissions
from bench.utils.hashing import hash_tensors


def test_file_is_read_in_chunks_and_has_the_digest_of_its_tensor(monkeypatch, tmp_path):
    pixels = torch.randint(256, (7, 3, 4, 5), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    np.save(tmp_path / "attack.npy", np.asfortranarray(pixels.permute(0, 2, 3, 1).numpy()))
    monkeypatch.setattr(submissions, "compute_chunk_size", lambda shape: 2)
    read_rows, row_counts = submissions.SubmissionImages.__getitem__, []

    def read_and_count_rows(self, rows):
        images = read_rows(self, rows)
        row_counts.append(len(images))
        return images

    monkeypatch.setattr(submissions.SubmissionImages, "__getitem__", read_and_count_rows)
    attack = load_submission(tmp_path / "attack.npy", (pixels, torch.arange(7) % 2), "linf", 0.01)
    assert (max(row_counts), attack.digest) == (2, hash_tensors({"images": pixels / 255}))
    assert torch.equal(attack.images[torch.tensor([5, 0])], pixels[[5, 0]] / 255)
    content = pickle.dumps(attack)
    (tmp_path / "attack.npy").unlink()
    assert torch.equal(pickle.loads(content).images, pixels / 255)
