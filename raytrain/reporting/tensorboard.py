"""A trial's scores and losses as a TensorBoard event file, which is derived from the state."""

import io
from collections.abc import Iterator

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import metadata
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.summary.writer.record_writer import RecordWriter

from raytrain.config.typed import is_number
from raytrain.errors import as_utf8
from raytrain.reporting.sizes import size_name
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Evaluation, LogPoint, Numbers, Trial

EVENTS_FILE = "events.out.tfevents.raytrain"


class EventFile:
    """Caches the records that it has made, since their checksums are slow to compute."""

    def __init__(self) -> None:
        # Each entry holds on to its evaluation or point, so that the `id` in its key is not reused.
        self._records: dict[int, tuple[Evaluation | LogPoint, bytes]] = {}

    def records(self, state: SweepState, trial: Trial) -> list[bytes]:
        records, seconds = list(_header(state, trial)), 0.0
        # A proxy's tags are its own, so that no chart or column mixes the scores of two sizes.
        prefix = "" if trial.proxy is None else f"proxy_{trial.proxy}/"
        for first in (trial.latest_run or [])[:1]:
            # This record makes TensorBoard forget the script's earlier start.
            start, at = SessionLog(status=SessionLog.START), state.started_at + first.seconds
            records.append(_record(Event(wall_time=at, step=first.step, session_log=start)))
        for point in trial.history():
            # Events are stamped with the trial's worker time, which TensorBoard shows as relative time.
            seconds = point.seconds if isinstance(point, Evaluation) else seconds
            if id(point) not in self._records:
                event = Event(wall_time=state.started_at + seconds, step=point.step)
                for tag, value in _scalars(point).items():
                    if value is not None:
                        event.summary.value.append(
                            Summary.Value(tag=as_utf8(prefix + tag), simple_value=value)
                        )
                self._records[id(point)] = point, _record(event)
            records.append(self._records[id(point)][1])
        return records


def records_in(content: bytes) -> Iterator[bytes]:
    """Split an event file into records, and drop a last one that a kill has cut short."""
    start = 0
    while (end := start + 16 + int.from_bytes(content[start : start + 8], "little")) <= len(content):
        yield content[start:end]
        start = end


def _header(state: SweepState, trial: Trial) -> Iterator[bytes]:
    yield _record(Event(wall_time=state.started_at, file_version="brain.Event:2"))
    session = HParamsPluginData(version=metadata.PLUGIN_DATA_VERSION)
    size = {"size": size_name(trial.proxy)} if state.spec.proxies else {}
    for key, value in (size | state.swept_values_of(trial.segments[0])).items():
        if is_number(value):
            session.session_start_info.hparams[as_utf8(key)].number_value = float(value)
        elif value is not None:
            session.session_start_info.hparams[as_utf8(key)].string_value = as_utf8(str(value))
    event = Event(wall_time=state.started_at)
    data = event.summary.value.add(tag=metadata.SESSION_START_INFO_TAG).metadata.plugin_data
    # The keys need a fixed order, since a resume would otherwise add the record a second time.
    data.plugin_name, data.content = metadata.PLUGIN_NAME, session.SerializeToString(deterministic=True)
    yield _record(event)


def _scalars(point: Evaluation | LogPoint) -> Numbers:
    if isinstance(point, LogPoint):
        return point.tagged
    scalars = {f"val/{name}": value for name, value in point.metrics.items()}
    for weights, metrics in point.scores.items() if len(point.scores) > 1 else ():
        scalars |= {f"val_{weights}/{name}": value for name, value in metrics.items()}
    return scalars


def _record(event: Event) -> bytes:
    RecordWriter(record := io.BytesIO()).write(event.SerializeToString())
    return record.getvalue()
