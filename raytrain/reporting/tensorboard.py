"""A trial's scores and losses as a TensorBoard event file. It follows from the state, and only grows."""

import struct
from collections.abc import Iterator

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import hparams

from raytrain.errors import as_utf8
from raytrain.state.sweep_state import SweepState
from raytrain.state.tables import values_in
from raytrain.state.trial import Evaluation, LogPoint, Numbers, Trial

EVENTS_FILE = "events.out.tfevents.raytrain"


class EventFile:
    """Keeps the records that it has made, since their checksums are slow."""

    def __init__(self) -> None:
        # By the identity of an evaluation or a point, which is kept alive here.
        self._records: dict[int, tuple[Evaluation | LogPoint, bytes]] = {}

    def records(self, state: SweepState, trial: Trial) -> list[bytes]:
        points: list[Evaluation | LogPoint] = [*trial.log_points, *trial.evaluations]
        records, seconds = list(_header(state, trial)), 0.0
        for point in sorted(points, key=lambda point: (point.segment, point.step)):
            # So TensorBoard's relative time is the trial's worker time.
            seconds = point.seconds if isinstance(point, Evaluation) else seconds
            if id(point) not in self._records:
                event = Event(wall_time=state.started_at + seconds, step=point.step)
                for tag, value in _scalars(point).items():
                    if value is not None:
                        event.summary.value.append(Summary.Value(tag=as_utf8(tag), simple_value=value))
                self._records[id(point)] = point, _record(event)
            records.append(self._records[id(point)][1])
        return records


def records_in(content: bytes) -> Iterator[bytes]:
    """Without a last one that a kill has cut short."""
    start = 0
    while (end := start + 16 + int.from_bytes(content[start : start + 8], "little")) <= len(content):
        yield content[start:end]
        start = end


def _header(state: SweepState, trial: Trial) -> Iterator[bytes]:
    yield _record(Event(wall_time=state.started_at, file_version="brain.Event:2"))
    values = {
        as_utf8(key): value if isinstance(value, int | float | None) else as_utf8(str(value))
        for key, value in values_in(state, trial.segments[0]).items()
    }
    _, session, _ = hparams(values, {})
    # Otherwise the keys' order differs from process to process, and a resume would add the record again.
    data = session.value[0].metadata.plugin_data
    data.content = HParamsPluginData.FromString(data.content).SerializeToString(deterministic=True)
    yield _record(Event(wall_time=state.started_at, summary=session))


def _scalars(point: Evaluation | LogPoint) -> Numbers:
    if isinstance(point, LogPoint):
        return point.tagged
    scalars = {f"val/{name}": value for name, value in point.metrics.items()}
    for weights, metrics in point.scores.items() if len(point.scores) > 1 else ():
        scalars |= {f"val_{weights}/{name}": value for name, value in metrics.items()}
    return scalars


def _record(event: Event) -> bytes:
    """In the TFRecord format. tensorboardX's own writer takes only a path, and empties that file."""
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, data))
