"""Saving at every step with `torch.distributed.checkpoint.async_save`."""

import warnings

from torch.distributed import checkpoint
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions


class AsyncSaver:
    """Torch's own saving in the background. Each save first waits for the one before it."""

    def __init__(self, keeps_buffers=False):
        """With `keeps_buffers`, each save copies the state into the memory of the save before."""
        warnings.simplefilter("ignore")
        self._under_way = None
        self._stager = None
        if keeps_buffers:
            options = StagingOptions(
                use_pinned_memory=False,
                use_shared_memory=False,
                use_async_staging=False,
                use_non_blocking_copy=False,
            )
            self._stager = DefaultStager(options)

    def save(self, state, folder):
        self.wait()
        writer = checkpoint.FileSystemWriter(folder, sync_files=False)
        self._under_way = checkpoint.async_save(
            state, storage_writer=writer, async_stager=self._stager, no_dist=True
        )

    def wait(self):
        if self._under_way is not None:
            self._under_way.result()
