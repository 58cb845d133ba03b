"""A connector that loads within the forward pass, as LMCache's does."""

from answers import BLOCK
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA


class Lost(KVConnectorMetadata):
    def __init__(self, blocks):
        self.blocks = blocks


class FailsOnce(KVConnectorBase_V1, SupportsHMA):
    """It promises the first request's first two blocks, and then cannot load them."""

    tried = False
    lost = ()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0 if self.tried else 2 * BLOCK, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self.tried, self.lost = True, blocks.get_block_ids()[0][:2]

    def build_connector_meta(self, scheduler_output):
        lost, self.lost = self.lost, ()
        return Lost(lost)

    def start_load_kv(self, forward_context, **kwargs):
        self.lost = self._get_connector_metadata().blocks

    def get_block_ids_with_load_errors(self):
        return set(self.lost)

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    wait_for_layer_load = save_kv_layer = wait_for_save = lambda *arguments, **options: None
