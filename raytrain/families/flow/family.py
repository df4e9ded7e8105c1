"""Steady flow from a signed distance field: the Pix2PixHD baseline of AMR-Net (Asahi et al., 2021)."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss, mse_loss

from raytrain import Family, toolkit
from raytrain.toolkit import Batch, Data, in_order, require

from . import published
from .loading import HeldOutCases, embedded_splits, read_folders, read_geometries
from .netcdf import write_prediction
from .network import Generator
from .scaling import Scaling, field_statistics, outside_obstacles
from .settings import LEVELS, FlowConfig

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TERM_SUFFIXES = ("_level0", "_level1", "")
_CELLS_PER_EVAL_BATCH = 2**17
_FIGURE_ITEMS = 4
# Over the training split, the scaled SDF's mean magnitude is at most 1.
_MAX_MEAN_SCALED_SDF = 10


class Flow(Family):
    """Predicts the velocity around obstacles from their signed distance field (SDF), at three resolutions."""

    Config = FlowConfig
    objective = ("mae", "min")
    default_loss_weights = {
        "l1": 1.0,
        "l2": 0.0,
        "l1_level0": 0.0,
        "l2_level0": 0.0,
        "l1_level1": 0.0,
        "l2_level1": 0.0,
    }

    mean_field: Tensor

    def __init__(self, config: toolkit.Config, train: Data) -> None:
        super().__init__()
        self.generator = Generator(config.model)
        statistics: dict[str, list] = {f"{field}{level}": [] for field in ("sdf", "flow") for level in LEVELS}
        total = torch.zeros_like(train[0]["flow2"], dtype=torch.float64)
        for _, batch in in_order(train, _batch_size(train)):
            total += batch["flow2"].sum(0)
            for name, seen in statistics.items():
                seen.append(field_statistics(batch[name]))
        self.scalings = nn.ModuleDict(
            {name: Scaling.fitted(seen, config.model.standardize) for name, seen in statistics.items()}
        )
        if config.model.scaling_constants == "published":
            self.scalings = published.scalings(config.model.standardize)
        self.register_buffer("mean_field", (total / len(train)).float())

    @staticmethod
    def load_data(config: toolkit.Config) -> dict[str, Data]:
        splits: dict[str, Data] = read_folders(config.data.path) if config.data.path else embedded_splits()
        return {**splits, "predict": HeldOutCases(splits)}

    @staticmethod
    def load_predict_data(config: toolkit.Config) -> Data | None:
        path = config.data.path
        return read_geometries(path) if path and not (path / "val").is_dir() else None

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        terms = {}
        for level, output in enumerate(self._scaled_flows(batch)):
            target = self.scalings[f"flow{level}"](batch[f"flow{level}"])
            terms[f"l1{_TERM_SUFFIXES[level]}"] = l1_loss(output, target)
            terms[f"l2{_TERM_SUFFIXES[level]}"] = mse_loss(output, target)
        return terms

    @torch.no_grad()
    def velocity(self, batch: Batch) -> Tensor:
        """From the raw `sdf0` to `sdf2`, (u, v) as (B, 2, H, W) in physical units, 0 inside obstacles."""
        expected, found = tuple(self.mean_field.shape[1:]), tuple(batch["sdf2"].shape[2:])
        require(found == expected, f"this model was trained on {expected} cells at level 2, but got {found}")
        flow = self.scalings["flow2"].undo(self._scaled_flows(batch)[2])  # type: ignore[operator]
        return outside_obstacles(flow, batch["sdf2"])

    def evaluate(self, data: Data, rng: torch.Generator) -> dict[str, float]:
        sums = torch.zeros(4, dtype=torch.float64)
        for batch in self.batches(data, _batch_size(data)):
            reference = outside_obstacles(batch["flow2"], batch["sdf2"])
            error = self.velocity(batch) - reference
            mean_field_error = outside_obstacles(self.mean_field, batch["sdf2"]) - reference
            parts = (error.abs(), mean_field_error.abs(), error.square(), reference.square())
            sums += torch.stack([part.sum(dtype=torch.float64) for part in parts]).cpu()
        mae, mean_field_mae, squared_error, squared_reference = sums / (len(data) * self.mean_field.numel())
        return {
            "mae": float(mae),
            "relative_l2": float((squared_error / squared_reference).sqrt()),
            "mean_field_mae": float(mean_field_mae),
        }

    def figures(self, data: Data, rng: torch.Generator) -> dict[str, Figure]:
        from .figures import fields_figure

        batch = next(self.batches(data, _FIGURE_ITEMS))
        fields = (batch["sdf2"][:, 0], batch["flow2"], self.velocity(batch))
        sdf, reference, predicted = (field.cpu().numpy() for field in fields)
        return {
            name: fields_figure(name, sdf, reference[:, i], predicted[:, i]) for i, name in enumerate("uv")
        }

    def predict(self, data: Data, rng: torch.Generator, out: Path) -> None:
        for batch in self.batches(data, _batch_size(data)):
            for row, flow in enumerate(self.velocity(batch)):
                name, sdf = batch["name"][row], batch["sdf2"][row]
                self._require_trained_units(name, sdf)
                reference = batch["flow2"][row] if "flow2" in batch else None
                write_prediction(out / f"{name}_Lv2.h5", sdf, reference, flow)

    def import_checkpoint(self, path: Path, weights: str, config: toolkit.Config) -> dict[str, Any]:
        self.scalings, config.model.scaling_constants = published.scalings(standardize=False), "published"
        return published.load(self.generator, config.model, path, weights)

    def export_checkpoint(self, out: Path, notes: dict[str, Any], config: toolkit.Config) -> None:
        published.write(self.generator, config.model, out, notes["epoch"])
        require(
            all(map(torch.equal, self.scalings.buffers(), published.scalings(standardize=False).buffers())),
            "the published program needs a model that was trained with model.scaling_constants=published",
        )

    def _require_trained_units(self, name: str, sdf: Tensor) -> None:
        scaling = self.scalings["sdf2"]
        require(
            scaling(sdf).abs().mean() <= _MAX_MEAN_SCALED_SDF,
            f"{name}: expected an SDF in the units of training, where it lies around "
            f"{scaling.get_buffer('centre').item():.3g}, found a mean of {sdf.mean():.3g}",
        )

    def _scaled_flows(self, batch: Batch) -> list[Tensor]:
        return self.generator([self.scalings[f"sdf{level}"](batch[f"sdf{level}"]) for level in LEVELS])


def _batch_size(data: Data) -> int:
    return max(1, _CELLS_PER_EVAL_BATCH // data[0]["sdf2"].numel())
