"""Tensors that go from device to device: one protocol over several thin transports.

Every transfer is first announced in an ordinary message, after all that can fail has been done, and
then carried out in the Plan's one order. So both ends always agree on whether there is a transfer
and on its size, and a failure before it is an ordinary failure of that execution.

A GPU stream must not wait for a peer's CPU, which may be waiting for a plain call that needs that
stream. So before an NCCL transfer, each end tells the others that it is ready.

Every wait on a GPU must be one that a survivor can end. Only a non-blocking NCCL communicator can
be aborted while it forms, and all CUDA IPC trials end before any forms. A wait for an interprocess
event cannot be cancelled (https://github.com/LMCache/LMCache/issues/4676), so CUDA IPC uses
counters. Freeing GPU memory waits for all of a process's streams, so its transports are aborted
side by side, and its NCCL communicators in one group (https://github.com/NVIDIA/nccl/issues/1013).
"""
