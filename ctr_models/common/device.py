"""Selection of a worker's device and precision, and the memory budget of its embedding tables."""

import torch

from ctr_models.common.process_group import ProcessGroup
from ctr_models.common.resources import get_available_memory, get_core_count
from schemas.errors import UserError
from schemas.training import TrainConfig

_TABLE_MEMORY_FRACTION = 0.8  # The rest is for batches, activations and the reader.
_MAX_LOADER_THREADS = 8  # More threads would only contend for the GIL.


def select_device(config: TrainConfig, group: ProcessGroup) -> torch.device:
    """Return the GPU of the worker's local rank and make it the current device, or return the CPU."""
    gpu_count = 0 if config.device == "cpu" else torch.cuda.device_count()
    if not gpu_count and config.device == "cuda":
        raise UserError("train.device is cuda, but torch detects no GPU. Check the driver, or set train.device=auto.")
    if not gpu_count:
        return torch.device("cpu")
    if group.local_world_size > gpu_count:
        raise UserError(
            f"This host has {group.local_world_size} workers but only {gpu_count} GPU(s). "
            "Use fewer workers, or set train.device=cpu."
        )
    torch.cuda.set_device(group.local_rank)
    return torch.device("cuda", group.local_rank)


def get_loader_thread_count(config: TrainConfig, group: ProcessGroup) -> int:
    """Return the size of each of a GPU worker's two thread pools: one decodes Parquet, and one encodes rows."""
    return max(1, min(_MAX_LOADER_THREADS, config.threads or get_core_count() // group.local_world_size))


def uses_bf16(config: TrainConfig, device: torch.device) -> bool:
    """Resolve `train.precision`. With `auto`, bf16 is used where the hardware supports it natively."""
    if config.precision != "auto":
        return config.precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def get_table_memory_budget(device: torch.device, local_world_size: int = 1) -> int:
    """Return the bytes that one worker may allocate for embedding tables."""
    free_bytes = (
        torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else get_available_memory() / local_world_size
    )
    return int(_TABLE_MEMORY_FRACTION * free_bytes)


def require_table_memory(required_bytes: int, device: torch.device, local_world_size: int = 1) -> None:
    """Raise `UserError` if `required_bytes` exceeds one worker's budget."""
    if required_bytes > (budget_bytes := get_table_memory_budget(device, local_world_size)):
        raise UserError(
            f"The embedding table needs {required_bytes / 2**30:,.1f} GiB on each worker, but {device} has "
            f"{budget_bytes / 2**30:,.1f} GiB available. Raise encoding.min_count; lower encoding.max_ids, "
            "encoding.buckets or model.size; or shard the table over more GPUs or hosts."
        )
