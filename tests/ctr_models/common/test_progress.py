import logging
import time

from ctr_models.common.progress import logger, report_progress


def test_log_estimates_the_remaining_time_at_most_every_30_seconds(monkeypatch, caplog):
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    with caplog.at_level(logging.INFO, logger.name), report_progress("Epoch 1", total=8) as advance:
        for _ in range(8):
            now += 20
            advance(1)
    assert caplog.messages == [
        "Epoch 1 ...",
        "Epoch 1: 25%, about 0:02:00 remaining",
        "Epoch 1: 50%, about 0:01:20 remaining",
        "Epoch 1: 75%, about 0:00:40 remaining",
        "Epoch 1: done in 160.0 s",
    ]
