"""Lowering the size limits, so that small data is batched and spilled to disk as large data is."""

from chainlift.io import storage, table


def shrink_memory(monkeypatch, batch_bytes=2**13):
    monkeypatch.setattr(storage, "MAX_MEMORY_BYTES", 0)
    monkeypatch.setattr(storage, "BATCH_BYTES", batch_bytes)
    monkeypatch.setattr(table, "BATCH_VALUES", batch_bytes)
