"""Inception's features and the metrics, beside torch-fidelity. The weights are random."""

from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from sides import DEVICE, ON_GPU, to_torch
from timing import Row, timed
from torch_fidelity import feature_extractor_inceptionv3 as peer
from torch_fidelity import metric_fid, metric_prc

from mmjax.data.dataset import Dataset, Subset
from mmjax.data.units import Units
from mmjax.experiment.features import load_features
from mmjax.metrics.distances import fit_gaussian, frechet_distance
from mmjax.metrics.neighbours import precision_and_recall


@torch.no_grad()
def rows(scratch: Path) -> Iterator[Row]:
    with (
        mock.patch.object(peer, "load_state_dict_from_url"),
        mock.patch.object(torch.nn.Module, "load_state_dict"),
    ):
        model = peer.FeatureExtractorInceptionV3("inception", ["2048"]).to(DEVICE)
    for name, tensor in model.state_dict().items():
        # Its default initialisation lets activations shrink to denormal numbers, which are slow.
        if name.endswith("conv.weight"):
            torch.nn.init.kaiming_normal_(tensor)
    torch.save(model.state_dict(), scratch / "random.pth")

    random = np.random.default_rng(0)
    images = random.integers(0, 256, (1_024 if ON_GPU else 32, 32, 32, 3), np.uint8)
    data = Subset.whole(Dataset(images))
    features = load_features("inception", str(scratch / "random.pth"), data, Units.fit(data, False))
    found = timed(
        lambda: next(features.extract([images])),
        lambda: [model(batch)[0].cpu() for batch in to_torch(images).split(64)],
        repeats=2,
    )
    ours, theirs = (timing.per(len(images)) for timing in found)
    yield Row("Inception features, per image", ours, "torch-fidelity", theirs)

    for count in (1_000, 10_000):
        sets = random.standard_normal((2, count, 2_048), np.float32)

        def our_fid(sets: np.ndarray = sets) -> float:
            return frechet_distance(*(fit_gaussian(np.split(x, len(x) // 500)) for x in sets))

        def their_fid(sets: np.ndarray = sets) -> object:
            statistics = map(metric_fid.fid_features_to_statistics, torch.from_numpy(sets))
            return metric_fid.fid_statistics_to_metric(*statistics, verbose=False)

        ours, theirs = timed(our_fid, their_fid, repeats=1, warm=False)
        yield Row(f"FID of {count:,} features per set", ours, "torch-fidelity", theirs)

    few = sets[:, :3_000]
    ours, theirs = timed(
        lambda: precision_and_recall(*few),
        lambda: metric_prc.prc_features_to_metric(*torch.from_numpy(few), verbose=False),
        repeats=1,
    )
    yield Row("Precision and recall of 3,000 per set", ours, "torch-fidelity", theirs)
