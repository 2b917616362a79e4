"""An executor on Ray: remote tasks, a Ray Data pipeline, or a Ray Train worker group."""

import logging
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import ray

from chainlift.errors import DataError
from chainlift.parallel.ray.serialization import BufferCache, SerializedTask, serialize_task
from chainlift.progress import logger, track_progress

_MAX_TRAINING_WORKERS = 16  # with more, each has too few rows of a batch


class RayExecutor:
    """Ray does all the scheduling, and retries a task if its worker dies."""

    def __init__(self) -> None:
        resources = ray.cluster_resources()
        self.cpu_count, self.gpu_count = max(int(resources.get("CPU", 0)), 1), int(resources.get("GPU", 0))
        self._buffers: BufferCache = WeakKeyDictionary()

    def map(self, function: Callable, items: Sequence) -> list:
        task = serialize_task(lambda index: function(items[index]), self._buffers)
        futures = [_remote_task.remote(task, index) for index in range(len(items))]
        return [_unwrap_result(ray.get(future)) for future in track_progress("Working on Ray", futures, len(futures))]

    def stream(self, items: Sequence, read: Callable[[Any], Iterable], function: Callable) -> Iterator:
        """Each batch is pickled as one row and one block of the Ray dataset, so Ray never retypes or regroups it."""
        import ray.data

        logging.getLogger("ray.data").setLevel(logging.ERROR)
        reader, task = serialize_task(read, self._buffers), serialize_task(function, self._buffers)

        def read_batches(row: dict) -> Iterator[dict]:
            try:
                for batch in reader.deserialize()(pickle.loads(row["item"])):
                    yield {"item": pickle.dumps(batch)}
            except DataError as error:
                yield {"item": pickle.dumps(error)}

        def process_batch(row: dict) -> dict:
            batch = pickle.loads(row["item"])
            return row if isinstance(batch, DataError) else {"item": pickle.dumps(_run_task(task, batch))}

        context = ray.data.DataContext.get_current().copy()
        context.execution_options.preserve_order, context.enable_progress_bars = True, False
        context.target_max_block_size = 1
        pickled_items = [{"item": pickle.dumps(item)} for item in items]
        with ray.data.DataContext.current(context):
            queue = ray.data.from_items(pickled_items, override_num_blocks=len(items))
            # Distinct resources stop Ray from fusing the two operators, which would tie a whole file to one core.
            readers = ray.data.TaskPoolStrategy(size=min(self.cpu_count, len(items)))
            rows = queue.flat_map(read_batches, num_cpus=0, compute=readers).map(process_batch)
        return (_unwrap_result(pickle.loads(row["item"])) for row in rows.iter_rows())

    def run_distributed(self, function: Callable, use_gpus: bool) -> Any:
        from chainlift.parallel.ray.training import run_worker_group  # which loads PyTorch

        use_gpus, task = use_gpus and self.gpu_count > 0, serialize_task(function, self._buffers)
        worker_count = min(self.gpu_count if use_gpus else self.cpu_count, _MAX_TRAINING_WORKERS)
        logger.info("Training on %d of Ray's %s", worker_count, "GPUs" if use_gpus else "cores")
        return _unwrap_result(run_worker_group(lambda: _run_task(task), worker_count, use_gpus))


def _run_task(task: SerializedTask, *arguments: Any) -> Any:
    """Return a DataError instead of raising it, since Ray would wrap it in a traceback."""
    try:
        return task.deserialize()(*arguments)
    except DataError as error:
        return error


_remote_task = ray.remote(_run_task)


def _unwrap_result(result: Any) -> Any:
    if isinstance(result, DataError):
        raise result
    return result
