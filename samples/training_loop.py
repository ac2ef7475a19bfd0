"""Stream one customer segment as NumPy tensors into a training loop, in bounded memory."""

import numpy as np
import pyarrow as pa
from playground import open_playground, print_profile
from pyarrow.compute import field

import lakehouse_offload as lo

FEATURES = ["a", "b", "c"]


def examples(count=200_000):
    """In segment 7, y is 2a - 3b + 0.5c and some noise. In the others it is only noise."""
    random = np.random.default_rng(0)
    features = random.standard_normal((count, len(FEATURES)), np.float32)
    segment = random.integers(0, 20, count)
    y = (segment == 7) * (features @ [2, -3, 0.5]) + random.normal(0, 0.1, count)
    columns = dict(zip(FEATURES, features.T, strict=True))
    return pa.table({"segment": segment, **columns, "y": y.astype(np.float32)})


with open_playground() as play:
    dataset = lo.to_dataset(play.iceberg_table("shop.examples", examples()))
    scanner = dataset.scanner([*FEATURES, "y"], field("segment") == 7, batch_size=256)

    weights = np.zeros(len(FEATURES), np.float32)
    with lo.profile() as profile:
        for epoch in range(1, 4):
            losses = []
            # The next row groups are scanned while this loop trains on the last.
            for batch in scanner.to_batches():
                tensor = batch.to_tensor().to_numpy()  # torch.from_numpy takes it from here
                x, y = tensor[:, :-1], tensor[:, -1]
                error = x @ weights - y
                weights -= 0.1 * x.T @ error / len(y)
                losses.append(np.mean(error**2))
            print(f"epoch {epoch}: loss {np.mean(losses):.2f}")
    print("weights:", ", ".join(f"{weight:.1f}" for weight in weights))
    print_profile(profile)
