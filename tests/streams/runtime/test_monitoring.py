from streams.runtime.monitoring import ProcessReport, WorkerMetrics, _Merged


def test_two_processes_metrics_read_as_one_workers():
    live, learning = WorkerMetrics(), WorkerMetrics()
    live.note_lags({"route": 7}, tasks=20)
    learning.note_lags({"queries": 3}, tasks=8)
    merged = _Merged(lambda: [ProcessReport(0, 0, one.collect()) for one in (live, learning)])
    values = {(s.name, *s.labels.values()): s.value for family in merged.collect() for s in family.samples}
    lags = {name[1]: value for name, value in values.items() if name[0] == "goalstream_worker_lag_records"}
    assert (values["goalstream_worker_tasks",], lags) == (28, {"route": 7, "queries": 3})
